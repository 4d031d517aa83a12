import pytest
from helpers import assert_refused, run_command, write_images

pytest.importorskip("trax")


@pytest.mark.slow
def test_invalid_region_is_reported_to_the_client(toy, scene, tmp_path):
    write_images(tmp_path, [scene.render_frame(0)])
    frame = f'@@TRAX:frame "file://{tmp_path / "0001.jpg"}"\n'
    requests = f'@@TRAX:initialize "20,30,40,50"\n{frame}@@TRAX:initialize\n@@TRAX:initialize "900,30,40,50"\n{frame}'

    process = run_command("trax", toy, "--backend", "openvino", "--threads", "1", input=requests)

    assert_refused(process, "outside the 640×360 frame")
    _, state, *_, last = process.stdout.splitlines()
    assert state.startswith('@@TRAX:state "20.0000,30.0000,40.0000,50.0000"') and "confidence=" in state
    assert last.startswith("@@TRAX:quit") and "900,30,40,50" in last
