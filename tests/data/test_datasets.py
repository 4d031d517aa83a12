import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from helpers import write_images

from siamedge.data.boxfile import read_regions
from siamedge.data.datasets import read_sequences
from siamedge.data.formats.otb import OTB_RANGES
from siamedge.data.formats.uav123 import UAV123_STARTS
from siamedge.runtime.errors import InputError

ROWS = [[10.5, 20, 30, 40], [11, 21, 31, 41]]


def write_sequence(directory, frames, files, image_subdirectory="", first=1):
    write_images(directory / image_subdirectory, [np.zeros((64, 96, 3), np.uint8)] * frames, first=first)
    for name, text in files.items():
        (directory / name).write_text(text)


@pytest.mark.parametrize(
    "text",
    [
        "10.5,20,30,40\n11,21,31,41",
        "10.5\t20\t30\t40\r\n11\t21\t31\t41\r\n",
        "10.5 20  30 40\r11 21 31 41\r",
        "\ufeffx;y;w;h\n10,5;20;30;40\n;;;\n11;21;31;41;\n",
        '# note\nTarget 1\n"x","y","width","height"\n\n"10.5", 20, 30, 40,\n11,\t21,\t31,\t41\n\n',
        "frame,h,w,y,x\n1,40,30,20,10.5\n2,41,31,21,11",
        ",x,y,w,h\n0,10.5,20,30,40\n1,11,21,31,41",
        "x1,y1,x2,y2\n10.5,20,40.5,60\n11,21,42,62",
        "[1.05e1, 20, 30, 40]\n[11, 21, 31, 41]",
    ],
)
def test_box_file_dialects_parse_identically(text, tmp_path):
    (tmp_path / "boxes").write_bytes(text.encode())
    assert read_regions(tmp_path / "boxes").tolist() == ROWS


@pytest.mark.parametrize(
    "row", ["1,2,3", "1,2,3,x", "1,,3,4", "1,2,3,4,5", "1,5,2,5,3,5,4", "1,2,inf,4", "#REF!,2,3,4", "1.202;2,5;3;4"]
)
@pytest.mark.parametrize("line", [1, 2])
def test_invalid_row_error_names_the_line(row, line, tmp_path):
    (tmp_path / "boxes").write_text("1,2,3,4\n" * (line - 1) + row)
    with pytest.raises(InputError, match=f"line {line}"):
        read_regions(tmp_path / "boxes")


def test_row_must_match_header(tmp_path):
    (tmp_path / "boxes").write_text('x,y,w,h\n"1,202",2,3,4')
    with pytest.raises(InputError, match="line 2"):
        read_regions(tmp_path / "boxes")


def test_count_mismatch_error_names_both_counts(scenes, tmp_path):
    write_sequence(tmp_path / "images", 3, {"groundtruth.txt": "1,2,3,4\n" * 5})
    shutil.copytree(scenes / "unseen" / "scene20", tmp_path / "video")
    (tmp_path / "video" / "groundtruth.txt").write_text("1,2,3,4\n" * 5)
    for name, frames in (("images", 3), ("video", 60)):
        with pytest.raises(InputError, match=f"5 boxes, but there are {frames} frames"):
            read_sequences(tmp_path / name)


def test_otb_frame_ranges_and_multiple_targets(tmp_path):
    row = "11,21,30,40\n"
    write_sequence(tmp_path / "David", 770, {"groundtruth_rect.txt": row * 471}, "img")
    write_sequence(tmp_path / "Human4", 2, {"groundtruth_rect.1.txt": "", "groundtruth_rect.2.txt": row * 2}, "img")
    write_sequence(
        tmp_path / "Jogging", 2, {"groundtruth_rect.1.txt": row * 2, "groundtruth_rect.2.txt": row * 2}, "img"
    )
    sequences = read_sequences(tmp_path)
    assert [sequence.name for sequence in sequences] == ["David", "Human4", "Jogging.1", "Jogging.2"]
    assert (sequences[0].media[0].name, len(sequences[0])) == (f"{OTB_RANGES['david'][0]:04d}.jpg", 471)
    assert sequences[0].boxes[0].tolist() == [10, 20, 30, 40]


def test_vot_polygons_become_enclosing_boxes(tmp_path):
    write_sequence(
        tmp_path / "ball", 2, {"groundtruth.txt": "20,10,30,20,20,30,10,20\n5,6,7,8", "sequence": ""}, "color"
    )
    (sequence,) = read_sequences(tmp_path)
    assert sequence.boxes.tolist() == [[10, 10, 20, 20], [5, 6, 7, 8]]
    assert (sequence.dataset, sequence.polygons.shape) == ("vot", (2, 8))


def test_got10k_absence_flags_and_test_split(tmp_path):
    flags = {"absence.label": "0\n1\n0\n", "cover.label": "8\n0\n3\n"}
    write_sequence(tmp_path / "val" / "GOT-10k_Val_000001", 3, {"groundtruth.txt": "1,2,30,40\n" * 3} | flags)
    write_sequence(tmp_path / "test" / "GOT-10k_Test_000001", 3, {"groundtruth.txt": "1,2,30,40\n"})
    test, val = read_sequences(tmp_path)
    assert (test.has_ground_truth, test.has_box.tolist(), test.dataset) == (False, [True, False, False], "got10k")
    assert (val.has_ground_truth, val.has_box.tolist(), val.boxes[0, 0]) == (True, [True, False, True], 1)


def test_lasot_selects_test_split(tmp_path):
    files = {"groundtruth.txt": "1,2,30,40\n" * 3, "full_occlusion.txt": "0,1,0", "out_of_view.txt": "0,0,1"}
    for name in ("cat-1", "cat-2"):
        write_sequence(tmp_path / "cat" / name, 3, files, "img")
    assert len(read_sequences(tmp_path)) == 2
    (tmp_path / "testing_set.txt").write_text("cat-2\n")
    (sequence,) = read_sequences(tmp_path)
    assert (sequence.name, sequence.has_box.tolist(), sequence.boxes[0, 0]) == ("cat-2", [True, False, False], 0)


@pytest.mark.parametrize(("release", "first"), [("UAV123", 415), ("UAV123_10fps", 139)])
def test_uav123_part_starts_at_its_offset(release, first, tmp_path):
    write_sequence(tmp_path / "data_seq" / release / "car16", 420, {})
    (tmp_path / "anno" / release / "att").mkdir(parents=True)
    (tmp_path / "anno" / release / "car16_2.txt").write_text("5,5,9,9\nNaN,NaN,NaN,NaN\n5,5,9,9\n")
    (sequence,) = read_sequences(tmp_path)
    assert (int(sequence.media[0].stem), sequence.has_box.tolist(), sequence.boxes[0, 0]) == (
        first,
        [True, False, True],
        4,
    )


def test_uav123_ranges_match_toolkit():
    expected = json.loads((Path(find_spec("got10k").origin).parent / "datasets" / "uav123.json").read_text())["UAV123"]
    start_frames = {
        f"{video}_{part}": start for video, starts in UAV123_STARTS.items() for part, start in enumerate(starts, 2)
    }
    assert start_frames == {name: entry["start_frame"] for name, entry in expected.items() if entry["start_frame"] > 1}


def test_videos_with_and_without_sidecar_box_files(scenes, tmp_path):
    for name in ("a.mp4", "b.MP4"):
        shutil.copy(scenes / "unseen" / "scene20" / "video.mp4", tmp_path / name)
    shutil.copy(scenes / "unseen" / "scene20" / "groundtruth.txt", tmp_path / "a.txt")
    assert [(s.name, s.has_ground_truth, len(s)) for s in read_sequences(tmp_path)] == [
        ("a", True, 60),
        ("b", False, 60),
    ]
    assert read_sequences(tmp_path / "b.MP4", (1, 2, 30, 40))[0].has_box.sum() == 1
    with pytest.raises(InputError, match="holds 2 sequences"):
        read_sequences(tmp_path, (1, 2, 30, 40))


def test_reference_sequences_have_expected_lengths(shared):
    expected = [line.split("\t") for line in (shared / "sequences" / "SOURCES.tsv").read_text().splitlines()[1:]]
    sequences = {sequence.name: sequence for sequence in read_sequences(shared / "sequences")}
    assert {name: len(sequence) for name, sequence in sequences.items()} == {
        row[0].split("/")[1]: int(row[2]) for row in expected
    }
    assert not sequences["person9"].has_box.all()


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\n1.jpg,640,480,car,100,50,140,110",
        "x1,y1,x2,y2,w,h\n100,50,140,110,40,60",
        "xtl,ytl,xbr,ybr\n100,50,140,110",
        "x0,y0,x1,y1\n100,50,140,110",
        "ymin xmin ymax xmax\n50 100 110 140",
        "# x1,y1,x2,y2\n# exported today\n100,50,140,110",
        "# Boxes are x1 y1 x2 y2, in pixels\n100,50,140,110",
        "# cx,cy,w,h\n120,80,40,60",
        "width,height,bbox_x,bbox_y,bbox_width,bbox_height\n640,480,100,50,40,60",
        "frame,id,bb_left,bb_top,bb_width,bb_height,conf,class\n1,1,100,50,40,60,1,1",
        '"100,0","50,0","40,0","60,0"',
        "# Made by the vision group\nGround truth for clip\n100,50,40,60",
    ],
)
def test_columns_are_read_by_name(text, tmp_path):
    (tmp_path / "boxes").write_text(text)
    assert read_regions(tmp_path / "boxes").tolist() == [[100, 50, 40, 60]]


@pytest.mark.parametrize(
    "text",
    [
        "frame,x,y,w,h\n10,3,3,3,3\n8,2,2,2,2\n9,,,,",
        "file,x,y,w,h\nf10.jpg,3,3,3,3\nf8.jpg,2,2,2,2\nf9.jpg,nan,nan,nan,nan",
    ],
)
def test_rows_are_ordered_by_their_frame_column(text, tmp_path):
    (tmp_path / "boxes").write_text(text)
    np.testing.assert_array_equal(read_regions(tmp_path / "boxes")[:, 0], [2, np.nan, 3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c,d\n100,50,140,110", "line 1.* not a known header"),
        ("# links,oben,rechts,unten\n100,50,140,110", "line 1.* not a known header"),
        ("x,y,x,y\n100,50,140,110", "line 1.* not a known header"),
        ("1,1,100,50,40,60,1,1", "line 1.* not a box's corners"),
        ("7,2,100,50,40,60,1,3", "line 1.* not a box's corners"),
        ("100,0,50,0,40,0,60,0", "line 1.* not a box's corners"),
        ("frame,x,y,w,h\n1,5,5,9,9\n1,6,6,9,9", "line 3.* repeats a frame number"),
        ("frame,x,y,w,h\n1,5,5,9,9\n2,5,5,9,9\n4,6,6,9,9", "line 4.* gap"),
        ("frame,x,y,w,h\n30,5,5,9,9", "not for the first frame"),
        ("width,height,xmin,ymin,xmax\n640,480,100,50,140", "line 1.* not a known header"),
        ("file,x,y,w,h\n1a.jpg,a,b,c,d\n2a.jpg,5,5,9,9", "line 2"),
        ("x,y,w,h\n", "no row of numbers"),
        ("1.202;50;40;60", "ambiguous number 1.202"),
        ("0.5,0.4,0.1,0.2", "normalized"),
    ],
)
def test_ambiguous_box_file_is_refused(text, message, tmp_path):
    (tmp_path / "boxes").write_text(text)
    with pytest.raises(InputError, match=message):
        read_regions(tmp_path / "boxes")


def test_box_file_with_another_name_is_read_or_reported(tmp_path):
    write_sequence(tmp_path, 2, {"annotations.txt": "1,2,30,40\n" * 2})
    assert read_sequences(tmp_path)[0].has_ground_truth
    (tmp_path / "annotations.txt").rename(tmp_path / "labels.csv")
    with pytest.raises(InputError, match=r"labels\.csv.* Rename the file to groundtruth\.txt"):
        read_sequences(tmp_path)
