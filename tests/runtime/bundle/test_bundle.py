import json
import subprocess
import sys

import pytest
from helpers import read_directory
from hypothesis import given
from hypothesis import strategies as st
from toy import TOY_SPEC, Toy

from siamedge.export.exporter import export
from siamedge.export.staging import stage_bundle
from siamedge.export.writer import BundleWriter
from siamedge.runtime import Bundle, Tracker
from siamedge.runtime.bundle.manifest import PROBES
from siamedge.runtime.bundle.reader import MAX_MANIFEST_BYTES, read_manifest, validate_bundle
from siamedge.runtime.errors import BundleError, EngineError
from siamedge.runtime.files import compute_digest

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=4,
)


def edit_manifest(directory, change, update_checksum=False):
    content = json.loads((directory / "manifest.json").read_text())
    change(content)
    if update_checksum:
        content["checksum"] = compute_digest({key: value for key, value in content.items() if key != "checksum"})
    (directory / "manifest.json").write_text(json.dumps(content))


def flip_middle_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: (b / "search.onnx").unlink(), "search.onnx is missing"),
        (lambda b: (b / "weights.bin").write_bytes(b"half"), "has 4 bytes"),
        (lambda b: flip_middle_bit(b / "weights.bin"), "weights.bin has changed"),
        (lambda b: (b / "manifest.json").unlink(), "not a bundle"),
        (lambda b: (b / "manifest.json").write_text('{"format": 1, "mod'), "not valid JSON"),
        (lambda b: (b / "manifest.json").write_bytes(b" " * (MAX_MANIFEST_BYTES + 1)), "over the limit"),
        (lambda b: edit_manifest(b, lambda m: m["tracking"].update(stride_px=16)), "has been edited"),
        (lambda b: edit_manifest(b, lambda m: m.update(format=3)), "format 3.*Upgrade"),
        (
            lambda b: edit_manifest(b, lambda m: m["graphs"][0].update(file="../x.onnx"), update_checksum=True),
            "graphs.0.file",
        ),
    ],
)
def test_a_damaged_bundle_is_refused(damage, message, toy_copy):
    damage(toy_copy)
    for opener in (validate_bundle, Tracker):
        with pytest.raises(BundleError, match=message):
            opener(toy_copy)


def test_manifest_accepts_bom_and_crlf(toy, toy_copy):
    path = toy_copy / "manifest.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Bundle(toy_copy).manifest == Bundle(toy).manifest


@given(key_indices=st.lists(st.integers(0, 99), min_size=1, max_size=5), value=JSON_VALUES)
def test_any_value_anywhere_in_a_manifest_is_read_or_refused(toy, tmp_path_factory, key_indices, value):
    directory = tmp_path_factory.mktemp("manifest")
    (directory / "manifest.json").write_bytes((toy / "manifest.json").read_bytes())

    def change(node):
        for key_index in key_indices:
            parent, key = node, list(node)[key_index % len(node)] if isinstance(node, dict) else key_index % len(node)
            if not (isinstance(node := node[key], dict | list) and node):
                break
        parent[key] = value

    edit_manifest(directory, change, update_checksum=True)
    try:
        manifest = read_manifest(directory)
    except BundleError as error:
        assert "\n" not in str(error)
    else:
        assert all(graph.file in manifest.files for graph in manifest.graphs)


@pytest.mark.parametrize("stages", [None, [], {"redetection": 1}])
def test_malformed_stages_are_refused(toy_copy, stages):
    edit_manifest(toy_copy, lambda content: content.update(stages=stages), update_checksum=True)
    with pytest.raises(BundleError, match="is not valid"):
        read_manifest(toy_copy)


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_non_bundle_directory_is_never_overwritten(name, tmp_path):
    (tmp_path / name).write_text('{"format": 1, "files": []}')
    with pytest.raises(BundleError, match="not a bundle"):
        export(Toy(), tmp_path, spec=TOY_SPEC)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_new_export_keeps_the_users_files_and_drops_stale_ones(toy_copy):
    (toy_copy / "notes").mkdir()
    (toy_copy / "notes" / "mine.txt").write_text("mine")
    validate_bundle(export(Toy(seed=1), toy_copy, spec=TOY_SPEC, adaptive=False))
    assert (toy_copy / "notes" / "mine.txt").read_text() == "mine"
    assert not list(toy_copy.glob("search-*"))


def test_killed_writer_keeps_previous_bundle_and_releases_lock(toy_copy):
    original_files = read_directory(toy_copy)
    script = (
        "import os, sys, pathlib\nfrom siamedge.export.staging import stage_bundle\n"
        "with stage_bundle(pathlib.Path(sys.argv[1])) as new:\n (new / 'search.onnx').touch(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, toy_copy]).returncode == -9
    assert read_directory(toy_copy) == original_files
    with pytest.raises(BundleError, match="Another command"), stage_bundle(toy_copy), stage_bundle(toy_copy):
        pass
    assert read_directory(toy_copy) == original_files
    assert list(toy_copy.parent.iterdir()) == [toy_copy]


def test_an_engine_that_fails_the_probes_does_not_track(toy, tmp_path):
    bundle = Bundle(toy)
    writer, probes = BundleWriter(tmp_path, bundle), bundle.load_arrays(PROBES)
    writer.add_arrays(PROBES, probes | {"255/response": probes["255/response"][::-1]})
    with pytest.raises(EngineError, match="Output validation failed"):
        Tracker(writer.update())


def test_git_clone_with_autocrlf_preserves_bundle(toy, tmp_path):
    def run_git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", "-c", "core.autocrlf=true", *identity, *arguments], cwd=tmp_path, check=True)

    with stage_bundle(tmp_path / "origin") as directory:
        BundleWriter(directory, Bundle(toy)).update()
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "bundle"]):
        run_git("-C", "origin", *arguments)
    run_git("clone", "-q", "origin", "clone")
    for name in ("manifest.json", *validate_bundle(tmp_path / "clone").files):
        assert (tmp_path / "clone" / name).read_bytes() == (tmp_path / "origin" / name).read_bytes()


def test_crlf_conversion_error_mentions_autocrlf(toy_copy):
    path = toy_copy / "template.onnx"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(BundleError, match=r"git clone -c core\.autocrlf=false"):
        Bundle(toy_copy)


def test_the_users_gitattributes_is_kept(toy, toy_copy):
    (toy_copy / ".gitattributes").write_text("*.bin filter=lfs -text\n")
    with stage_bundle(toy_copy) as directory:
        BundleWriter(directory, Bundle(toy)).update()
    assert (toy_copy / ".gitattributes").read_text() == "*.bin filter=lfs -text\n"
