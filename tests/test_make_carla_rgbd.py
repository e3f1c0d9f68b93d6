import numpy as np
from PIL import Image

from armory_clamp.datasets import FolderSettings, FrameFolder
from benchmarks.make_carla_rgbd import make


def test_a_replica_of_the_source_gives_the_described_folders(tmp_path):
    source = tmp_path / "clone/Docs/CARLARainDataset"
    instances = np.zeros((1024, 2048, 3), np.uint8)
    for (left, top, right, bottom), colour in [
        ((128, 256, 160, 320), (12, 0, 1)),
        ((160, 256, 192, 320), (12, 1, 1)),  # another pedestrian, touching the first
        ((960, 512, 1088, 576), (14, 5, 5)),  # a car across both views
        ((320, 160, 352, 192), (7, 9, 9)),
        ((384, 160, 416, 192), (7, 9, 9)),  # a second light on the same pole
        ((640, 640, 648, 648), (14, 6, 6)),  # under 60 pixels
        ((640, 320, 704, 384), (17, 7, 7)),  # a train
    ]:
        instances[top:bottom, left:right] = colour
    depth = np.repeat(np.arange(1024)[:, None] // 4, 2048, axis=1).astype(np.uint8)
    for index, name in enumerate("abcde"):
        for file, pixels in {
            f"background/seq{name}..jpg": np.full((1024, 2048, 3), (200, 40 * index, 0), np.uint8),
            f"depth/seq{name}.png": depth,
            f"instance_segmentation/seq{name}.png": instances,
        }.items():
            (source / file).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(source / file)

    make(tmp_path / "clone", tmp_path / "out")
    assert FrameFolder(tmp_path / "out/calibration").names() == ["b_left", "b_right"]
    frames = FrameFolder(tmp_path / "out/eval", FolderSettings(depth_encoding="log"))
    assert frames.names() == [f"{name}_{side}" for name in "ace" for side in ("left", "right")]
    left, right = frames[2], frames[3]
    np.testing.assert_allclose(left.rgb[0, 0], (200, 80, 0), atol=2)
    assert left.depth.values[[0, -1], 0].tolist() == [32, 223]
    assert left.objects.labels.tolist() == [1, 1, 2, 3, 3]
    assert left.objects.boxes[[0, 2]].tolist() == [[100, 100, 125, 150], [750, 300, 800, 350]]
    assert right.objects.boxes.tolist() == [[0, 300, 50, 350]]
