"""Two small Darknet models, and a literal, slow reading of the format in float64."""

import itertools

import cv2
import numpy as np
from scipy.special import expit

WIDTH, HEIGHT = 96, 64


def conv(filters, size=3, activation="leaky", **more):
    usual = {"batch_normalize": 1, "stride": 1, "pad": 1, "activation": activation}
    return "convolutional", {"filters": filters, "size": size} | usual | more


def head(kind, activation="linear", **more):
    output = conv(16, 1, activation, batch_normalize=0)
    return [output, (kind, {"classes": 3} | more)]


_ANCHORS = {"anchors": [14, 20, 30, 18, 36, 40, 60, 44], "num": 4}
MODELS = {
    "yolo": [
        conv(8, stride=2),
        ("maxpool", {"size": 2, "stride": 2}),
        conv(8, activation="mish", groups=4),
        ("route", {"layers": [-1], "groups": 2, "group_id": 1}),
        conv(8, 1, "swish"),
        ("dropout", {"probability": 0.2}),
        ("shortcut", {"from": [1], "activation": "linear"}),
        conv(8, 5, "relu", stride=2),
        ("avgpool", {}),
        conv(8, 1, "logistic"),
        ("scale_channels", {"from": [-3]}),
        ("maxpool", {"size": 3, "stride": 2}),
        ("maxpool", {"size": 2, "stride": 1}),
        *head("yolo", mask=[2, 3], scale_x_y=1.1, **_ANCHORS),
        ("route", {"layers": [-3]}),
        ("upsample", {"stride": 2}),
        ("route", {"layers": [-1, 7]}),
        *head("yolo", "logistic", mask=[0, 1], scale_x_y=2, new_coords=1, **_ANCHORS),
    ],
    "region": [
        conv(8, stride=2),
        ("maxpool", {"size": 2, "stride": 2}),
        conv(8, stride=2),
        conv(8, stride=2),
        ("route", {"layers": [-2]}),
        ("reorg", {"stride": 2}),
        ("route", {"layers": [-1, -3]}),
        *head("region", anchors=[1.2, 1.9, 3.1, 2.2], num=2, softmax=1),
    ],
}
_ACTIVATIONS = {
    "leaky": lambda x: np.where(x > 0, x, x / 10),
    "linear": lambda x: x,
    "logistic": expit,
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "relu": lambda x: x.clip(0),
    "swish": lambda x: x * expit(x),
}


def write_model(folder, name):
    """Returns the .cfg. YOLOv2's weights have the older, shorter header."""
    net = {"width": WIDTH, "height": HEIGHT, "channels": 3, "letter_box": int(name == "region")}
    lines = []
    for kind, options in [("net", net), *MODELS[name]]:
        lines += ["", f"[{kind}]", "# a comment"]
        lines += [f"{key} = {str(value).strip('[]')}" for key, value in options.items()]
    (cfg := folder / f"{name}.cfg").write_text("\n".join(lines))
    header = [0, 1, 0, 9] if name == "region" else [0, 2, 5, 9, 0]
    _, values = run(name, np.zeros((3, HEIGHT, WIDTH)))
    cfg.with_suffix(".weights").write_bytes(np.int32(header).tobytes() + values.tobytes())
    return cfg


def run(name, picture):
    """Rows of centre, size and class scores for a 3xHxW picture, and the weights that it drew."""
    rng, drawn, maps, rows, x = np.random.default_rng(0), [], [], [], picture

    def draw(low, high, *shape):
        drawn.append(rng.uniform(low, high, shape).astype(np.float32))
        return drawn[-1]

    for kind, options in MODELS[name]:
        others = [maps[layer] for layer in options.get("layers", options.get("from", []))]
        if kind == "convolutional":
            x = _convolve(x, options, draw)
        elif kind == "maxpool":
            size, stride = options["size"], options["stride"]
            starts = (np.arange(0, side, stride) - (size - 1) // 2 for side in x.shape[1:])
            spans = [[slice(max(0, at), at + size) for at in each] for each in starts]
            x = np.array([[x[:, a, b].max(axis=(1, 2)) for b in spans[1]] for a in spans[0]])
            x = x.transpose(2, 0, 1)
        elif kind == "route":
            parts = (np.split(each, options.get("groups", 1)) for each in others)
            x = np.concatenate([part[options.get("group_id", 0)] for part in parts])
        elif kind in ("shortcut", "scale_channels"):
            x = x + others[0] if kind == "shortcut" else x * others[0]
        elif kind == "avgpool":
            x = x.mean(axis=(1, 2), keepdims=True)
        elif kind == "upsample":
            x = x.repeat(2, axis=1).repeat(2, axis=2)
        elif kind == "reorg":
            x = _reorg(x)
        elif kind in ("yolo", "region"):
            rows += _decode(x, kind, options)
        maps.append(x)
    return np.array(rows), np.concatenate([each.ravel() for each in drawn])


def detect(name, rgb):
    """Boxes, labels and scores in an HxWx3 picture that is taller, in proportion, than the net."""
    height, width = rgb.shape[:2]
    shown = width * HEIGHT // height if name == "region" else WIDTH
    left, canvas = (WIDTH - shown) // 2, np.full((HEIGHT, WIDTH, 3), 0.5)
    canvas[:, left : left + shown] = cv2.resize(rgb / 255, (shown, HEIGHT))
    rows, _ = run(name, canvas.transpose(2, 0, 1))
    corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])
    kept = [
        (row, label)
        for label in range(3)
        for row in cv2.dnn.NMSBoxes(corners.tolist(), rows[:, 4 + label].tolist(), 0.005, 0.45)
    ]
    kept = sorted(kept, key=lambda pair: -rows[pair[0], 4 + pair[1]])[:300]
    chosen, labels = np.transpose(kept)
    corners[:, 2:] += corners[:, :2]
    boxes = (corners[chosen] - [left, 0] * 2) * ([width / shown, height / HEIGHT] * 2)
    scores = rows[chosen, 4 + labels]
    return {"boxes": boxes.clip(0, [width, height] * 2), "labels": labels, "scores": scores}


def _convolve(x, options, draw):
    count, size, stride = options["filters"], options["size"], options["stride"]
    groups, bias = options.get("groups", 1), draw(-0.3, 0.3, count, 1, 1)
    if options["batch_normalize"]:
        scale, mean, variance = (draw(low, low + 0.6, count, 1, 1) for low in (0.7, -0.3, 0.5))
    reach = 2.2 / (len(x) // groups * size**2) ** 0.5
    kernels = draw(-reach, reach, count, len(x) // groups, size, size)
    padded = np.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))
    pairs = zip(
        np.split(windows[:, ::stride, ::stride], groups), np.split(kernels, groups), strict=True
    )
    x = np.concatenate([np.einsum("cyxij,fcij->fyx", *pair) for pair in pairs])
    if options["batch_normalize"]:
        x = (x - mean) / np.sqrt(variance + 1e-5) * scale
    return _ACTIVATIONS[options["activation"]](x + bias)


def _reorg(x):
    channels, height, width = x.shape
    wide, result = x.reshape(channels // 4, height * 2, width * 2), np.empty_like(x)
    for channel, row, column in np.ndindex(x.shape):
        phase, plane = divmod(channel, channels // 4)
        result[channel, row, column] = wide[plane, row * 2 + phase // 2, column * 2 + phase % 2]
    return result.reshape(channels * 4, height // 2, width // 2)


def _decode(x, kind, options):
    cell, spread = np.array([WIDTH / x.shape[2], HEIGHT / x.shape[1]]), options.get("scale_x_y", 1)
    anchors = np.reshape(options["anchors"], (-1, 2))[options.get("mask", [0, 1])]
    rows = []
    for row, column, index in itertools.product(*map(range, (*x.shape[1:], 2))):
        raw = x[index * 8 : index * 8 + 8, row, column]
        shares = raw if options.get("new_coords") else expit(raw)
        centre = ([column, row] + shares[:2] * spread - (spread - 1) / 2) * cell
        size = anchors[index] * (
            4 * raw[2:4] ** 2 if options.get("new_coords") else np.exp(raw[2:4])
        )
        classes = shares[5:]
        if kind == "region":
            size, classes = size * cell, np.exp(raw[5:]) / np.exp(raw[5:]).sum()
        rows.append([*centre, *size, *(shares[4] * classes)])
    return rows
