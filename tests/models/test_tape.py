import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from armory_clamp.models.windowed.rules import NotWindowable
from armory_clamp.models.windowed.tape import CUT_CELLS, CUT_PIXELS, Tape
from armory_clamp.models.windowed.window import Box, Window, read


def batch_norm():
    layer = nn.BatchNorm2d(4).eval()
    for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(values, 0.5, 1.5)
    return layer


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.conv = wiring, nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return self.wiring(self.conv, x)


def top_down(conv, x):
    return x + functional.interpolate(conv(functional.max_pool2d(x, 1, 2)), size=x.shape[2:])


def two_streams(conv, x):
    still = torch.arange(x.shape[3]).expand(x.shape).double()
    mixing = conv.weight.reshape(4, -1, 1, 1)[:, :8]
    return functional.conv2d(torch.cat([still, conv(x)], 1), mixing, conv.bias)


def in_place_residual(conv, x):
    out = conv(x)
    out += x
    out.relu_()  # the result is not assigned, which a tracer would miss
    return out


def attention(conv, x):
    keys = conv(x).flatten(2)
    mixed = (keys @ keys.transpose(1, 2) / keys.shape[2]).softmax(dim=-1) @ x.flatten(2)
    mixed += keys
    return mixed.reshape(x.shape)


LAYERS = [
    lambda: nn.Conv2d(4, 4, 3, padding=1),
    lambda: nn.Conv2d(4, 4, 1),
    lambda: nn.Conv2d(4, 4, 1, stride=2),
    lambda: nn.Conv2d(4, 4, 7, 2, 3),
    lambda: nn.Conv2d(4, 4, (2, 3), (1, 2), (1, 2)),
    lambda: nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2),
    batch_norm,
    lambda: nn.ReLU(inplace=True),
    lambda: nn.Hardswish(inplace=True),
    lambda: nn.LeakyReLU(0.2),
    lambda: nn.MaxPool2d(3, 2, 1),
    lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    lambda: nn.AvgPool2d(5, 1, 2, count_include_pad=False),
    lambda: nn.Upsample(scale_factor=1.5),
    lambda: Wired(lambda conv, x: x * conv(x).sigmoid() * torch.linspace(1, 2, x.shape[3])),
    lambda: Wired(two_streams),
    lambda: Wired(top_down),
    lambda: Wired(in_place_residual),
    lambda: Wired(lambda conv, x: torch.tanh(2 * x) - conv(x) / 3 + 1),
    lambda: Wired(lambda conv, x: conv(torch.cat([x[:, 3:], x[:, :3].sigmoid()], 1))),
    lambda: Wired(lambda conv, x: conv(torch.cat(x.chunk(2, 1)[::-1], 1))),
    lambda: Wired(lambda conv, x: torch.cat(x.split([1, 3], dim=1)[::-1], 1)),
    lambda: nn.Sequential(nn.ConstantPad2d((0, 1, 2, 1), -9.0), nn.MaxPool2d(2)),
    lambda: nn.Dropout().eval(),
    # These are not local.
    lambda: Wired(lambda conv, x: x * conv(functional.adaptive_avg_pool2d(x, 1)).sigmoid()),
    lambda: Wired(attention),
    lambda: Wired(lambda conv, x: (x - x.mean()) * x[:, :1].flip(3)),
    lambda: Wired(lambda conv, x: torch.ones(x.shape).double().add_(conv(x), alpha=2)),
    lambda: Wired(lambda conv, x: torch.cat(x.flatten(2).chunk(2, 1)[::-1], 1).view(x.shape)),
    lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"),
    lambda: nn.GroupNorm(1, 4),
    lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="replicate"),
]


@settings(max_examples=250)
@given(st.lists(st.sampled_from(LAYERS), min_size=1, max_size=5), st.integers(1, 4), st.data())
def test_windows_give_the_dense_values_and_gradients(layers, channels, data):
    torch.manual_seed(0)
    model = nn.Sequential(*(build() for build in layers)).double().requires_grad_(False)
    height, width = (data.draw(st.integers(20, 41)) for _ in range(2))
    top, left = data.draw(st.integers(0, height - 1)), data.draw(st.integers(0, width - 1))
    bottom, right = data.draw(st.integers(top + 1, height)), data.draw(st.integers(left + 1, width))
    box, clean = Box(top, left, bottom, right), torch.randn(1, 4, height, width).double()
    change = torch.randn_like(box.crop(clean[:, :channels])).requires_grad_()
    changed = clean.clone()
    box.crop(changed[:, :channels]).add_(change)
    dense = changed
    for layer in model:
        dense = layer(dense.clone())  # autograd refuses two in-place layers in a row
    weights = torch.randn_like(dense)
    (expected,) = torch.autograd.grad((dense * weights).sum(), change)

    tape = Tape(lambda x: [model(x)], clean, channels)
    (window,) = tape.replay(Window(box.crop(clean[:, :channels]) + change, box))
    torch.testing.assert_close(read(tape.clean_outputs[0], window, Box.whole(dense)), dense)
    total = (window.values * window.box.crop(weights)).sum() if window else 0 * change.sum()
    torch.testing.assert_close(torch.autograd.grad(total, change)[0], expected)


def test_a_window_grows_only_by_the_kernels_reach_and_skips_untouched_streams():
    conv = nn.Conv2d(3, 8, 3, 2, 1)
    tape = Tape(
        lambda x: [conv(x[:, :3]).relu(), conv(x[:, 3:]).relu()], torch.rand(1, 6, 64, 64), 3
    )
    rgb, depth = tape.replay(Window(torch.rand(1, 3, 4, 4), Box(10, 20, 14, 24)))
    assert (rgb.box, depth) == (Box(5, 10, 8, 13), None)


def test_a_cut_window_stays_near_its_focus_even_after_a_global_layer():
    layers = [nn.Conv2d(4, 4, 3, padding=1) for _ in range(30)]
    model = nn.Sequential(*layers[:15], nn.GroupNorm(1, 4), *layers[15:])
    tape, box = Tape(lambda x: [model(x)], torch.rand(1, 4, 96, 96), 4), Box(40, 40, 50, 50)
    window = Window(torch.rand(1, 4, 10, 10), box)
    (exact,), (cut,) = tape.replay(window), tape.replay(window, focus=box)
    assert (exact.box, cut.box) == (Box(0, 0, 96, 96), box.grown(CUT_PIXELS + CUT_CELLS))
    torch.testing.assert_close(
        box.crop(exact.values), box.within(cut.box).crop(cut.values), atol=0.01, rtol=0
    )


def fills_a_view(x):
    canvas = torch.zeros(1, 4, 8, 8)
    canvas[:, :2].add_(x)
    return canvas


def writes_through_a_view(x):
    x[:, :1].relu_()
    return x + 1


@pytest.mark.parametrize(
    "network",
    [
        lambda x: x if x[0, 0, 0, 0] > 0 else -x,
        lambda x: x.data + 1,
        lambda x: x[x > 0],
        lambda x: x.round(),
        nn.Dropout().train(),
        nn.BatchNorm2d(2).train(),
        writes_through_a_view,
        fills_a_view,
    ],
)
def test_what_windows_cannot_follow_is_refused(network):
    with pytest.raises(NotWindowable):
        Tape(lambda x: [network(x)], torch.rand(1, 2, 8, 8), 2)
