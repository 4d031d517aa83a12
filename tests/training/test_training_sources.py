import json

import cv2
import numpy as np
import pytest
from helpers import write_images
from PIL import Image

from siamedge.runtime.bundle.settings import CenternessSettings
from siamedge.runtime.decoders import create_decoder
from siamedge.runtime.errors import InputError
from siamedge.training.config import TrainingConfig
from siamedge.training.datasets import read_datasets
from siamedge.training.pairs import PairDataset

BOX = (30, 20, 40, 24)


def draw_box(box=BOX, size=(160, 120)):
    image = np.zeros((size[1], size[0], 3), np.uint8)
    image[box[1] : box[1] + box[3], box[0] : box[0] + box[2]] = 200
    return image


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    is_image = isinstance(content, np.ndarray)
    path.write_bytes(cv2.imencode(".png", content)[1].tobytes() if is_image else content.encode())


def measure_box(image):
    return cv2.boundingRect((image[:, :, 0] > 80).astype(np.uint8))


def read_tables(data, frame_aspect_ratio=None):
    return read_datasets(data, None, frame_aspect_ratio).create_tables(None)


def assert_boxes_match_images(table, target_count, box_count, tolerance_px=0):
    assert (table.target_count, table.box_count) == (target_count, box_count)
    for image, box in map(table.read_row, range(box_count)):
        assert box == pytest.approx(measure_box(image), abs=tolerance_px)


def format_coco(boxes=(BOX,), **image_fields):
    image = {"id": 7, "file_name": "a.png", "width": 160, "height": 120} | image_fields
    annotations = [{"image_id": 7, "bbox": box, "segmentation": [[1, 2]]} for box in boxes]
    return json.dumps({"images": [image], "annotations": [*annotations, {"image_id": 7, "iscrowd": 1, "bbox": BOX}]})


def format_voc(boxes, pixel_origin, extra=""):
    objects = (
        f"<object>{extra}<part><bndbox><xmin>1</xmin></bndbox></part><bndbox><xmax>{x + w - 1 + pixel_origin}</xmax>"
        f"<xmin>{x + pixel_origin}</xmin><ymax>{y + h - 1 + pixel_origin}</ymax><ymin>{y + pixel_origin}</ymin>"
        "</bndbox></object>"
        for x, y, w, h in boxes
    )
    return f"<annotation><size><width>160</width><height>120</height></size>{''.join(objects)}</annotation>"


def create_pairs(tables, **settings):
    decoder = create_decoder(CenternessSettings(), 25)
    return PairDataset(tables, decoder, TrainingConfig(**settings))


@pytest.mark.parametrize(
    ("annotation_file", "image_directory"),
    [
        ("annotations/instances_train2017.json", "train2017"),
        ("annotations/instances_train2017.json", "images/train2017"),
        ("annotations/instances_default.json", "images"),
        ("train/_annotations.coco.json", "train"),
        ("labels.json", "data"),
    ],
)
def test_coco_layouts_drop_crowds_and_degenerate_boxes(annotation_file, image_directory, tmp_path):
    write_file(tmp_path / annotation_file, format_coco([BOX, (5, 5, 0.5, 30), (170, 5, 20, 20)]))
    write_file(tmp_path / image_directory / "a.png", draw_box())
    for data in (tmp_path, tmp_path / annotation_file):
        (table,) = read_tables(data)
        assert_boxes_match_images(table, 1, 1)
        assert table.dropped_count == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco_root_uses_the_training_instances(encoding, tmp_path):
    for name in ("instances_val2017", "person_keypoints_train2017", "captions_train2017"):
        write_file(tmp_path / "annotations" / f"{name}.json", format_coco([BOX] * 3))
    (tmp_path / "annotations" / "instances_train2017.json").write_text(format_coco(), encoding)
    write_file(tmp_path / "train2017" / "a.png", draw_box())
    assert_boxes_match_images(*read_tables(tmp_path), 1, 1)
    write_file(tmp_path / "annotations" / "instances_train2014.json", format_coco())
    with pytest.raises(InputError, match="several COCO files"):
        read_tables(tmp_path)


def test_boxes_follow_an_image_that_was_resized_after_annotation(tmp_path):
    write_file(tmp_path / "labels.json", format_coco([[2 * value for value in BOX]], width=320, height=240))
    write_file(tmp_path / "a.png", draw_box())
    assert_boxes_match_images(*read_tables(tmp_path), 1, 1)


@pytest.mark.parametrize(("box", "width", "height"), [(BOX, 160, 120), ((76, 30, 24, 40), 120, 160)])
def test_exif_orientation_is_applied_only_if_the_annotation_did(box, width, height, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Rotate clockwise for display.
    Image.fromarray(draw_box()).save(tmp_path / "a.jpg", exif=exif, quality=95)
    write_file(tmp_path / "labels.json", format_coco([box], file_name="a.jpg", width=width, height=height))
    assert_boxes_match_images(*read_tables(tmp_path), 1, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_coco()[:-9], "not valid COCO JSON"),
        (format_coco(id=8), "image_id"),
        (format_coco([[1, 2, 3]]), "bbox of four numbers"),
        (format_coco([[0.1, 0.1, 0.5, 0.5]]), "no box of at least 2×2 pixels"),
        (format_coco(file_name="b.png"), "b.png, which is not in"),
    ],
)
def test_invalid_coco_error_names_the_file(content, message, tmp_path):
    write_file(tmp_path / "labels.json", content)
    write_file(tmp_path / "a.png", draw_box())
    with pytest.raises(InputError, match=rf"labels\.json.*{message}"):
        read_tables(tmp_path)


def test_voc_is_one_based_and_uses_the_training_split(tmp_path):
    for name, extra in (("a", ""), ("b", "<difficult>1</difficult>"), ("validation", "")):
        write_file(tmp_path / "Annotations" / f"{name}.xml", format_voc([BOX], 1, extra))
        write_file(tmp_path / "JPEGImages" / f"{name}.jpg", draw_box())
    assert_boxes_match_images(*read_tables(tmp_path), 2, 2)
    write_file(tmp_path / "ImageSets" / "Main" / "train.txt", "\ufeffa\r\nb\r\n\r\n")
    assert_boxes_match_images(*read_tables(tmp_path), 1, 1)
    (tmp_path / "JPEGImages" / "a.jpg").unlink()
    with pytest.raises(InputError, match=r"do not exist.*a\.jpg"):
        read_tables(tmp_path)
    write_file(tmp_path / "Annotations" / "a.xml", format_voc([BOX], 1).replace("<ymin>21", "<ymin>"))
    with pytest.raises(InputError, match=r"a\.xml"):
        read_tables(tmp_path)


def test_imagenet_root_gives_det_images_and_vid_tracks(tmp_path):
    def write_frame(name, box, extra=""):
        write_file(tmp_path / "Annotations" / f"{name}.xml", format_voc([box], 0, extra))
        write_file(tmp_path / "Data" / f"{name}.JPEG", draw_box(box))

    for name in ("DET/train/2013/n01/n01_1", "DET/train/2014/a", "DET/val/b"):
        write_frame(name, BOX)
    for video in ("train/part/first", "train/part/second", "val/third"):
        for index in (0, 1, 50):
            write_frame(f"VID/{video}/{index:06d}", (30 + index, 20, 40, 24), "<trackid>0</trackid>")
    det, vid = read_tables(tmp_path)
    assert_boxes_match_images(det, 2, 2)
    assert_boxes_match_images(vid, 2, 6)
    rng = np.random.default_rng(0)
    gaps = {abs(np.subtract(*(vid.read_row(row)[1].x for row in vid.sample_rows(rng, 10)))) for _ in range(30)}
    assert gaps == {0, 1}
    for subpath in ("Data/VID", "Annotations/VID/train"):
        assert [table.compute_hash() for table in read_tables(tmp_path / subpath)] == [vid.compute_hash()]


@pytest.mark.parametrize("is_normalized", [False, True])
def test_pysot_boxes_are_centered_and_scaled_as_their_crops(is_normalized, tmp_path):
    x, y, w, h = BOX
    scale = 127 / np.sqrt((w + (w + h) / 2) * (h + (w + h) / 2))
    shift = 255 - scale * np.array([x + (w - 1) / 2, y + (h - 1) / 2])
    crop = cv2.warpAffine(draw_box(), np.column_stack([scale * np.eye(2), shift]), (511, 511))
    for frame in ("000000", "000003"):
        write_file(tmp_path / "crop511" / "a" / "clip" / f"{frame}.00.x.jpg", crop)
    corners = (np.array([x, y, x + w, y + h]) / ([160, 120] * 2 if is_normalized else 1)).tolist()
    frames = {"000000": corners, "000003": corners, "000004": [0, 0, 0, 0]}
    write_file(tmp_path / "train.json", json.dumps({"./a/clip": {"00": frames}}))
    write_file(tmp_path / "val.json", "{}")
    if is_normalized:
        with pytest.raises(InputError, match="frame_aspect_ratio"):
            read_tables(tmp_path)
    for data in (tmp_path, tmp_path / "train.json", tmp_path / "crop511"):
        assert_boxes_match_images(*read_tables(data, 4 / 3), 1, 2, tolerance_px=1.5)


def test_pairs_mix_datasets_by_weight_and_have_the_target_at_its_label(tmp_path):
    write_file(tmp_path / "coco" / "labels.json", format_coco())
    write_file(tmp_path / "coco" / "a.png", draw_box())
    write_images(tmp_path / "video" / "img", [draw_box((30, 20, 24, 40))] * 2, "{}.png")
    write_file(tmp_path / "video" / "groundtruth.txt", "30,20,24,40\n" * 2)
    tables = read_tables([tmp_path / "coco", tmp_path / "video"])
    pairs, wide_count = create_pairs(tables, dataset_weights=(3, 1)), 0
    for _, search, (dx, dy, w, h) in map(pairs.__getitem__, range(100)):
        assert measure_box(search) == pytest.approx((127.5 + dx - w / 2, 127.5 + dy - h / 2, w, h), abs=4)
        wide_count += w > h
    assert wide_count == pytest.approx(75, abs=10)
    with pytest.raises(InputError, match=r"max_gap_frames has 3 values.*2 datasets"):
        create_pairs(tables, max_gap_frames=(1, 2, 3))


def test_blur_changes_only_the_given_fraction_of_search_crops(tmp_path):
    write_file(tmp_path / "labels.json", format_coco())
    write_file(tmp_path / "a.png", draw_box())
    sharp, blurred = (create_pairs(read_tables(tmp_path), blur_probability=value) for value in (0, 0.2))
    is_equal = [list(map(np.array_equal, sharp[index], blurred[index])) for index in range(100)]
    assert (100 - np.sum(is_equal, 0)).tolist() == [0, pytest.approx(20, abs=8), 0]


def test_lasot_root_gives_its_training_split(tmp_path):
    for name in ("cat-1", "cat-2"):
        write_images(tmp_path / "cat" / name / "img", [draw_box()] * 2, "{:08d}.jpg")
        write_file(tmp_path / "cat" / name / "groundtruth.txt", "31,21,40,24\n" * 2)
        write_file(tmp_path / "cat" / name / "out_of_view.txt", "0,0")
    write_file(tmp_path / "testing_set.txt", "cat-1\n")
    datasets = read_datasets(tmp_path, None, None)
    assert [sequence.name for sequence in (*datasets.training[0].sequences, *datasets.validation)] == ["cat-2"]
