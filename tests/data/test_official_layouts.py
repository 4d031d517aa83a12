import os

import numpy as np
import pytest
from got10k.datasets import VOT, TColor128
from layouts import encode_mask, generate_polygons, write_frames, write_rows, write_vot_sequence

from siamedge.data.datasets import read_dataset, read_sequences
from siamedge.runtime.errors import InputError

BOX = [11, 21, 30, 40]
MOT_ROWS = ["3,7,13,21,30,40,1,1,0.2", "1,2,1,1,9,9,1,1,1", "2,7,11,21,30,40,1,1,1", "4,7,1,1,9,9,0,1,1"]


def write_sequence(directory, files, frame_count=2):
    write_frames(directory / "img", frame_count)
    for name, rows in files.items():
        write_rows(directory / name, rows)


def read_names(directory, **options):
    return [sequence.name for sequence in read_sequences(directory, **options)]


@pytest.mark.parametrize("release", ["UAV123", "UAV123_10fps"])
def test_uav123_is_trimmed_to_its_annotations(release, tmp_path):
    write_frames(tmp_path / "data_seq" / release / "truck2", 6)
    write_rows(tmp_path / "anno" / release / "truck2.txt", [BOX] * 4)
    write_rows(tmp_path / "anno" / release / "att" / "truck2.txt", [[1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0]])
    (sequence,) = read_sequences(tmp_path)
    assert [int(image.stem) for image in sequence.media] == [1, 2, 3, 4]
    assert sequence.attributes == ("Scale variation", "Partial occlusion")


def test_uav123_continues_after_a_sequence_with_too_few_frames(tmp_path):
    for name, frame_count in (("bike1", 2), ("bike2", 3)):
        write_frames(tmp_path / "data_seq" / "UAV123" / name, frame_count)
        write_rows(tmp_path / "anno" / "UAV123" / f"{name}.txt", [BOX] * 3)
    dataset = read_dataset(tmp_path)
    assert [entry.name for entry in (*dataset.errors, *dataset.sequences)] == ["bike1", "bike2"]
    for data in (tmp_path, dataset):
        with pytest.raises(InputError, match=r"bike1\.txt has 3 boxes, but there are 2 frames"):
            read_sequences(data)


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [2260, 2270])
def test_lasot_monkey_17_is_cut(row_count, tmp_path):
    directory = tmp_path / "monkey" / "monkey-17"
    write_sequence(directory, {"groundtruth.txt": [BOX] * row_count, "out_of_view.txt": [[0] * row_count]}, 1)
    for number in range(2, 2271):
        os.link(directory / "img" / "00000001.png", directory / "img" / f"{number:08d}.png")
    write_rows(tmp_path / "att" / "monkey-17.txt", [[0, 0, 1] + [0] * 11])
    (sequence,) = read_sequences(tmp_path)
    assert (len(sequence), len(sequence.media), sequence.attributes) == (2260, 2260, ("Deformation",))


def test_lasot_training_split_excludes_the_test_split(tmp_path):
    for name in ("cat-1", "cat-2", "train-1"):
        write_sequence(tmp_path / name[:-2] / name, {"groundtruth.txt": [BOX] * 2, "out_of_view.txt": ["0,0"]})
    write_rows(tmp_path / "testing_set.txt", ["cat-2"])
    assert (read_names(tmp_path), read_names(tmp_path, split="train")) == (["cat-2"], ["cat-1", "train-1"])
    write_rows(tmp_path / "training_set.txt", ["cat-1"])
    assert read_names(tmp_path, split="train") == ["cat-1"]
    assert read_names(tmp_path / "cat" / "cat-2", split="train") == ["cat-2"]


@pytest.mark.parametrize(
    ("training_file", "held_out_file"),
    [
        ("train/GOT-10k_Train_000001/groundtruth.txt", "val/GOT-10k_Val_000001/groundtruth.txt"),
        ("TRAIN_11/anno/first.txt", "TEST/anno/second.txt"),
        ("Train/first/groundtruth.txt", "Test/second/groundtruth.txt"),
    ],
)
def test_root_gives_its_training_split(training_file, held_out_file, tmp_path):
    def add_sequence(file):
        write_rows(file, [BOX] * 2)
        write_frames(file.parents[1] / "frames" / file.stem if file.parent.name == "anno" else file.parent, 2)

    add_sequence(tmp_path / held_out_file)
    if held_out_file != "Test/second/groundtruth.txt":
        with pytest.raises(InputError, match="no sequence of its training split"):
            read_sequences(tmp_path, split="train")
    add_sequence(tmp_path / training_file)
    assert len(read_sequences(tmp_path)) == 2
    assert [item.annotation_file for item in read_sequences(tmp_path, split="train")] == [tmp_path / training_file]
    assert len(read_sequences(tmp_path / held_out_file.partition("/")[0], split="train")) == 1


def test_polygons_start_from_got10k_boxes(tmp_path):
    polygons = generate_polygons(20, 0)
    write_frames(tmp_path / "clip", 20, "{:08d}.jpg")
    write_vot_sequence(tmp_path / "clip", polygons)
    (sequence,) = read_sequences(tmp_path)
    np.testing.assert_allclose(sequence.reference_boxes, VOT(str(tmp_path), 2018, download=False)[0][1])
    assert (sequence.boxes[:, 2:].prod(1) / sequence.reference_boxes[:, 2:].prod(1)).max() > 1.5


@pytest.mark.parametrize(
    ("dataset", "files", "expected"),
    [
        ("sequences", {}, "vot"),
        ("pivot2016", {}, "vot"),
        ("VOT2014", {}, "vot"),
        ("VOT2016", {}, "vot2016"),
        ("vot2018_runs/VOT-ST2019", {}, "vot2019"),
        ("vot2018/sequences", {"../config.yaml": ["stack: vot2019/shortterm"]}, "vot2019"),
        ("data", {"description.json": ['{"name": "VOT2016 Challenge"}']}, "vot2016"),
        ("data", {"clip/anchor.value": [1, 0]}, "vot2020"),
        ("vot_2022", {"clip/anchor.value": [1, 0]}, "vot2022"),
    ],
)
def test_vot_year_is_recognized(dataset, files, expected, tmp_path):
    write_frames(tmp_path / dataset / "clip" / "color", 2)
    write_vot_sequence(tmp_path / dataset / "clip", [BOX] * 2)
    for name, rows in files.items():
        write_rows(tmp_path / dataset / name, rows)
    assert read_sequences(tmp_path / dataset)[0].dataset == expected


def test_vot_masks_give_their_enclosing_boxes(tmp_path):
    rows = ["m10,20,4,3,1,2,2,1", encode_mask(np.full(8, np.nan)), "5,6,7,8"]
    write_sequence(tmp_path, {"groundtruth.txt": rows, "anchor.value": [1, -1]}, 3)
    (sequence,) = read_sequences(tmp_path)
    np.testing.assert_array_equal(sequence.boxes, [[11, 20, 2, 2], [np.nan] * 4, [5, 6, 7, 8]])
    assert (sequence.dataset, sequence.anchors.tolist()) == ("vot2020", [1, -1, 0])


def test_tc128_frame_range_matches_got10k(tmp_path):
    write_frames(tmp_path / "Kite_ce" / "img", 8, "{:04d}.jpg", first=2)
    write_rows(tmp_path / "Kite_ce" / "Kite_ce_gt.txt", [BOX] * 3)
    write_rows(tmp_path / "Kite_ce" / "Kite_ce_frames.txt", ["5,7"])
    (sequence,) = read_sequences(tmp_path)
    images, boxes = TColor128(str(tmp_path), download=False)[0]
    assert (list(map(str, sequence.media)), (sequence.boxes + np.array([1, 1, 0, 0])).tolist()) == (
        images,
        boxes.tolist(),
    )


@pytest.mark.parametrize(
    ("files", "options", "expected_format", "x"),
    [
        ({"gt/gt.txt": MOT_ROWS}, {}, "mot", 10),
        ({"gt.txt": MOT_ROWS}, {}, "mot", 10),
        ({"gt/gt.txt": ["frame;id;x;y;w;h;conf", *(row.replace(",", ";") for row in MOT_ROWS)]}, {}, "mot", 10),
        ({"gt/gt.txt": MOT_ROWS, "gt/labels.txt": ["car"]}, {}, "cvat-mot", 11),
        ({"gt/gt.txt": MOT_ROWS}, {"format": "cvat-mot"}, "cvat-mot", 11),
        ({"gt.txt": [row[: row.index(",40") + 3] for row in MOT_ROWS[::2]]}, {"format": "mot"}, "mot", 10),
    ],
)
def test_mot_track_is_read(files, options, expected_format, x, tmp_path):
    write_frames(tmp_path / ("img1" if "gt/gt.txt" in files else "img"), 4)
    for name, rows in files.items():
        write_rows(tmp_path / name, rows)
    (sequence,) = read_sequences(tmp_path, track=7, **options)
    np.testing.assert_array_equal(sequence.boxes[:, 0], [np.nan, x, x + 2, np.nan])
    assert (sequence.dataset, sequence.has_ground_truth) == (expected_format, True)


@pytest.mark.parametrize(
    ("extra_rows", "track", "message"),
    [
        ([], None, "has 2 tracks. Choose one of 2, 7 with `track`"),
        ([], 3, "has no track 3"),
        (["5,7,1,1,9,9,1,1,1"], 7, "outside the 4 frames"),
        (["0,7,1,1,9,9,1,1,1"], 7, "outside the 4 frames"),
        (["2,7,1,1,9,9,1,1,1"], 7, "two boxes for one frame"),
        (["1,7,1,1,9"], 7, "line 5"),
        (["1,7,,1,9,9,1,1,1"], 7, "line 5"),
        (["1,7,inf,1,9,9,1,1,1"], 7, "line 5"),
    ],
)
def test_ambiguous_mot_track_is_refused(extra_rows, track, message, tmp_path):
    write_sequence(tmp_path, {"gt/gt.txt": MOT_ROWS + extra_rows}, 4)
    with pytest.raises(InputError, match=message):
        read_sequences(tmp_path, track=track)


def test_mot_header_with_other_columns_is_refused(tmp_path):
    write_sequence(tmp_path, {"gt/gt.txt": ["frame,id,x1,y1,x2,y2", *MOT_ROWS]}, 4)
    with pytest.raises(InputError, match="not the header of MOTChallenge"):
        read_sequences(tmp_path, track=7)


@pytest.mark.slow
def test_train_and_calibrate_do_not_read_the_test_split(toy_copy, tmp_path):
    from siamedge import calibrate, train

    write_sequence(tmp_path / "LaSOT" / "cat" / "cat-1", {"groundtruth.txt": [BOX] * 2, "out_of_view.txt": ["0,0"]})
    write_rows(tmp_path / "LaSOT" / "testing_set.txt", ["cat-1"])
    with pytest.raises(InputError, match="no sequence of its training split"):
        calibrate(toy_copy, tmp_path / "LaSOT")
    with pytest.raises(InputError, match="no sequence of its training split"):
        train("siamfc-attention", tmp_path / "LaSOT", tmp_path / "model.pth")


def test_training_takes_the_longest_track(tmp_path):
    write_sequence(tmp_path, {"gt/gt.txt": MOT_ROWS}, 4)
    assert read_sequences(tmp_path, split="train")[0].has_box.tolist() == [False, True, True, False]


def write_cvat_export(directory, frame_numbers, meta="", rotation=0):
    first, second, third = frame_numbers
    corners = f'ytl="20" xbr="50.5" ybr="40" rotation="{rotation}"'
    (directory / "annotations.xml").write_text(
        f"""<?xml version="1.0" encoding="utf-8"?>
        <annotations><version>1.1</version><meta><task>{meta}</task></meta>
        <track id="0" label="bus"><box frame="{first}" outside="0" xtl="1" {corners}/></track>
        <track id="1" label="car">
            <box frame="{first}" outside="0" occluded="0" xtl="10.5" {corners}/>
            <box frame="{second}" outside="0" occluded="1" xtl="12.5" {corners}/>
            <box frame="{third}" outside="1" occluded="0" xtl="12.5" {corners}/>
        </track></annotations>"""
    )


@pytest.mark.parametrize(
    ("names", "frame_numbers", "meta"),
    [
        ([f"frame_{number:06d}" for number in range(4)], (1, 2, 3), "<size>4</size><start_frame>0</start_frame>"),
        ([f"frame_{number:06d}" for number in (10, 15, 20, 25)], (15, 20, 25), "<start_frame>10</start_frame>"),
        (
            ["a1", "a2", "a3", "a4"],
            (12, 14, 16),
            "<size>4</size><start_frame>10</start_frame><frame_filter>step=2</frame_filter>",
        ),
        ([f"frame_{number:06d}" for number in range(1, 5)], (1, 2, 3), "<size>4</size><start_frame>0</start_frame>"),
    ],
)
def test_cvat_track_is_read(names, frame_numbers, meta, tmp_path):
    for name in names:
        write_frames(tmp_path / "images", 1, f"{name}.PNG")
    write_cvat_export(tmp_path, frame_numbers, meta)
    (sequence,) = read_sequences(tmp_path, track=1)
    np.testing.assert_array_equal(sequence.boxes, [[np.nan] * 4, [10.5, 20, 40, 20], [12.5, 20, 38, 20], [np.nan] * 4])


def test_cvat_rotation_gives_a_polygon(tmp_path):
    write_frames(tmp_path / "images", 3)
    write_cvat_export(tmp_path, (0, 1, 2), rotation=90)
    assert read_sequences(tmp_path, track=1)[0].polygons[0] == pytest.approx([40.5, 10, 40.5, 50, 20.5, 50, 20.5, 10])
    (tmp_path / "annotations.xml").write_text('<annotations><track id="0">')
    with pytest.raises(InputError, match="not a valid CVAT export"):
        read_sequences(tmp_path)


def test_format_overrides_the_recognized_one(tmp_path):
    write_sequence(tmp_path, {"groundtruth_rect.txt": [BOX] * 2})
    for name, expected in ((None, ("otb", 10)), ("directory", ("directory", 11)), ("uav123", ("uav123", 10))):
        (sequence,) = read_sequences(tmp_path, format=name)
        assert (sequence.dataset, sequence.boxes[0, 0]) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "coco"}, "no dataset format 'coco'. Choose among directory, vot"),
        ({"format": "cvat"}, "is not in format='cvat'"),
        ({"track": 1}, "`track` is for CVAT and MOTChallenge"),
        ({"split": "val"}, "split='val' is invalid"),
    ],
)
def test_option_that_does_not_fit_the_data_is_refused(options, message, tmp_path):
    write_sequence(tmp_path, {"groundtruth.txt": [BOX] * 2})
    with pytest.raises(InputError, match=message):
        read_sequences(tmp_path, **options)
