import collections
import copy
import dataclasses
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from tracker_styles import WIDTH, CachedTemplate, Correlation, ListInput, OneStream

from siamedge.export.exporter import export
from siamedge.models.adapter.factory import generate_tracks
from siamedge.models.custom import adapt_module, load_custom_model
from siamedge.models.original import load_original_model
from siamedge.models.spec import read_spec
from siamedge.runtime.errors import ExportError, InputError

SPEC = {"decoder": "points", "color": "bgr", "white": 1, "template_px": 31, "search_px": 95}
Pair = collections.namedtuple("Pair", "previous older")
GLOBAL_STATE = {}


@dataclasses.dataclass
class Memory:
    value: torch.Tensor


def create_module(create_state, mix_features):
    """Return a module whose `template` sets `state` to `create_state(zeros)`."""

    class Network(Correlation):
        def reset_state(self):
            self.state = create_state(torch.zeros(1, WIDTH, 6, 6))

    Network.mix_features = mix_features
    torch.manual_seed(0)
    return Network().eval()


def update_dict(self, features):
    self.state["levels"][0] = features + 0.5 * self.state["levels"][0]
    return self.state["levels"][0]


def update_object(self, features):
    self.state = Memory(features + 0.5 * self.state.value)
    return self.state.value


def shift_tuple(self, features):
    older, self.state = self.state.older, Pair(features, self.state.previous)
    return features + older


def shift_deque(self, features):
    mixed = features + self.state[0]
    self.state.append(features)
    return mixed


def write_slice(self, features):
    mixed = features + self.state
    self.state[:, :4] = features[:, 4:]
    return mixed


def write_through_data(self, features):
    self.state.data.add_(0.0001 * features)
    return features + self.state


def assign_data(self, features):
    self.state.data = self.state + features
    return features + self.state


def update_class_attribute(self, features):
    type(self).total = features + getattr(self, "total", 0)
    return self.total


def keep_first_frame(self, features):
    if self.state is None:
        self.state = features
    return features + self.state


def overwrite_unread_buffer(self, features):
    return self.state.copy_(features) * 2


CARRIED_STATES = {
    "dict": (lambda zeros: {"levels": [zeros]}, update_dict, 1),
    "object": (Memory, update_object, 1),
    "tuple": (lambda zeros: Pair(zeros, zeros), shift_tuple, 2),
    "deque": (lambda zeros: collections.deque([zeros, zeros + 1], 2), shift_deque, 2),
    "slice": (lambda zeros: zeros, write_slice, 1),
    "data-write": (lambda zeros: zeros + 1, write_through_data, 1),
    "data-assignment": (lambda zeros: zeros, assign_data, 1),
    "class-attribute": (lambda zeros: None, update_class_attribute, 1),
    "first-frame": (lambda zeros: None, keep_first_frame, 2),
    "unread": (lambda zeros: zeros, overwrite_unread_buffer, 0),
}


@pytest.mark.parametrize("kind", CARRIED_STATES)
@torch.no_grad()
def test_state_is_found_wherever_it_is_kept(kind):
    create_state, mix_features, state_count = CARRIED_STATES[kind]
    module = create_module(create_state, mix_features)
    network, crops = adapt_module(module, read_spec(SPEC)).network, generate_tracks(31, 95)[1]
    assert network.state_count == state_count
    assert not {"state", "kernel", "total"} & set(dir(module))
    features = list(network.template(crops.template))
    expected_frames = create_module(create_state, mix_features).run_frames(
        crops.template / 255, None, [search / 255 for search in crops.searches]
    )
    for search, expected in zip(crops.searches, expected_frames, strict=True):
        network.search(features, search.flip(3))  # An extra search must not advance the state.
        cls, _, *next_state = network.search(features, search).values()
        torch.testing.assert_close(cls, expected["cls"])
        features[len(features) - state_count :] = next_state


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["slice", "data-write", "data-assignment", "class-attribute"])
def test_state_that_is_written_in_place_is_exported(kind, tmp_path):
    create_state, mix_features, state_count = CARRIED_STATES[kind]
    bundle = export(
        create_module(create_state, mix_features), tmp_path / "b", spec=SPEC, allow_untrained=True, adaptive=False
    )
    assert len(bundle.manifest.graphs[1].state_outputs) == state_count


@pytest.mark.slow
def test_a_trace_that_differs_on_a_later_frame_is_refused(tmp_path):
    def mix_features(self, features):
        self.state = [self.state[0] + 1, self.state[1]]
        if not torch.compiler.is_exporting():
            self.state[1] = torch.where(self.state[0] > 3, features, self.state[1])
        return features + 0 * self.state[1]

    module = create_module(lambda zeros: [zeros, zeros + 1], mix_features)
    with pytest.raises(ExportError, match=r"On frame 4, self\.state\[1\] differs"):
        export(module, tmp_path / "b", spec=SPEC, allow_untrained=True)


def count_frames(self, features):
    self.state += 1
    return features * (2 if self.state % 100 == 0 else 1)


def count_with_iterator(self, features):
    return features * (2 if next(self.state) == 100 else 1)


def append_features(self, features):
    self.state.append(features)
    return sum(self.state)


def concatenate_features(self, features):
    self.state = torch.cat([self.state, features])
    return self.state.mean(0, keepdim=True)


def update_array(self, features):
    self.state += 1
    return features


def update_global(self, features):
    GLOBAL_STATE["memory"] = features + GLOBAL_STATE["memory"]
    return GLOBAL_STATE["memory"]


@pytest.mark.parametrize(
    ("create_state", "mix_features", "message"),
    [
        (lambda zeros: 0, count_frames, r"the int self\.state changes"),
        (lambda zeros: itertools.count(), count_with_iterator, r"the count self\.state changes"),
        (lambda zeros: [], append_features, r"the length of self\.state changes from 1 to 2"),
        (lambda zeros: zeros, concatenate_features, r"the shape of self\.state changes from \(2, 8, 6, 6\)"),
        (lambda zeros: np.zeros(2), update_array, r"the ndarray self\.state changes"),
        (lambda zeros: GLOBAL_STATE.update(memory=zeros), update_global, "global variable"),
    ],
)
def test_state_that_cannot_be_carried_is_refused(create_state, mix_features, message):
    with pytest.raises(ExportError, match=message):
        adapt_module(create_module(create_state, mix_features), read_spec(SPEC))


def test_a_python_value_from_the_template_is_refused():
    class Network(Correlation):
        def reset_state(self):
            self.gain = float(self.kernel.mean())

    with pytest.raises(ExportError, match=r"from one template to another, the float self\.gain changes"):
        adapt_module(Network(), read_spec(SPEC))


def test_the_module_is_unchanged_after_a_refusal():
    class Network(Correlation):
        def mix_features(self, features):
            self.cls.bias.data += 1
            self.log.append(1)
            return features

    module = Network()
    module.log, bias = [], module.cls.bias.detach().clone()
    with pytest.raises(ExportError, match=r"self\.log"):
        adapt_module(module, read_spec(SPEC))
    assert module.log == []
    assert torch.equal(module.cls.bias, bias)


class CudaNetwork(Correlation):
    def __init__(self):
        super().__init__()
        self.gain, self.grid = nn.Parameter(torch.ones(1).cuda()), torch.ones(6, device="cuda:0")
        self.backbone.cuda()
        self.cls.to("cuda")
        self.loc.to(device=torch.device("cuda", 1), dtype=torch.float32)

    def temple(self, z):
        return self.backbone(z.cuda(non_blocking=True)).mean((2, 3), keepdim=True)

    def mix_features(self, features):
        offset = torch.ones(6).to("cuda", torch.float32) + torch.arange(6).type(torch.cuda.FloatTensor)
        return features.cuda() * self.gain + self.grid + offset + torch.zeros(1, device=0)

    def search(self, x, kernel):
        self.kernel = kernel
        return self.track(x)


@pytest.mark.slow
def test_cuda_calls_run_on_the_cpu_and_the_calls_are_stored(tmp_path):
    state = Correlation().state_dict() | {"gain": torch.ones(1)}
    torch.save(state, tmp_path / "net.pth")
    factory = f"{__name__}:CudaNetwork"
    spec = SPEC | {"template_call": "temple(template)", "search_call": "search(search, kernel=features)"}
    bundle = export(
        tmp_path / "net.pth", tmp_path / "b", model=factory, spec=spec, allow_untrained=True, adaptive=False
    )
    original = load_original_model(bundle.manifest, tmp_path / "net.pth", factory)
    assert original.network(torch.zeros(1, 3, 31, 31), torch.zeros(1, 3, 95, 95))["cls"].shape == (1, 2, 6, 6)
    if not torch.cuda.is_available():
        with pytest.raises((AssertionError, RuntimeError)):
            torch.ones(1).cuda()


def create_with_cuda_stream():
    raise RuntimeError("Found no NVIDIA driver on your system")


def test_another_use_of_cuda_is_located(tmp_path):
    torch.save(Correlation().state_dict(), tmp_path / "net.pth")
    with pytest.raises(
        InputError, match=r"no other use of CUDA\.\n.*test_custom_modules.py, line \d+:\n +raise Runtime"
    ):
        load_custom_model(tmp_path / "net.pth", f"{__name__}:create_with_cuda_stream", read_spec(SPEC))


def branch_on_values(self, features):
    if features.max() > 0.5:
        features = features / features.max()
    return features


def use_untranslatable_operator(self, features):
    return torch.special.bessel_j0(features)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mix_features", "statement"),
    [
        (branch_on_values, "if features.max() > 0.5:"),
        (use_untranslatable_operator, "return torch.special.bessel_j0(features)"),
    ],
)
def test_a_trace_error_names_the_line(mix_features, statement, tmp_path, capfd):
    with pytest.raises(ExportError) as caught:
        export(create_module(lambda zeros: None, mix_features), tmp_path / "b", spec=SPEC)
    _, location, source = str(caught.value).splitlines()
    assert location.strip() == f"{__file__}, line {mix_features.__code__.co_firstlineno + 1}:"
    assert source.strip() == statement
    assert capfd.readouterr() == ("", "")


def test_after_load_runs_once_on_each_submodule():
    module = CachedTemplate()
    module.attention.extra = copy.deepcopy(module.embedding)
    for _ in range(2):
        adapt_module(module, read_spec("asymtrack"))
    assert hasattr(module.attention.extra, "fused")
    assert not any(child.training or "switch_to_deploy" in vars(child) for child in module.modules())


def test_temple_and_forward_need_no_keys():
    class Network(Correlation):
        template, temple, forward = None, Correlation.template, Correlation.track

    assert list(adapt_module(Network(), read_spec(SPEC)).network.outputs) == ["cls", "loc"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"search_call": "forward_head"}, "needs its arguments"),
        ({"search_call": "forward_head(x)"}, "'x' in forward_head"),
        ({"search_call": "forward_head(search"}, "not a Python expression"),
        ({"search_call": "forward_head(search + 1)"}, r"search \+ 1 is not a call"),
        ({"search_call": "half()"}, "half is not a public method"),
        ({"search_call": "head.__init__(search)"}, "is not a public method"),
        ({"template_call": "forward_backbone(search)"}, "the template graph has no search crop"),
        ({"search_call": "forward_head(features)"}, "needs a template_call"),
        ({"search_call": "forward_neck(search)"}, "no method forward_neck"),
        ({"search_call": "forward_backbone(search, template)"}, r"does not match forward_backbone\(images_list\)"),
        ({"search_call": ""}, "Set template_call and search_call"),
        ({"search_call": "forward_backbone([search, online_template])"}, "has_score = true"),
        ({"has_score": True, "online_template_interval": 5}, "none of its calls passes online_template"),
        ({"after_load": "fuse"}, "no submodule of ListInput has that method"),
        ({"after_load": "fuse()"}, "without parentheses"),
    ],
)
def test_an_invalid_call_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        adapt_module(ListInput(), read_spec("hit", settings))


def test_a_failure_in_the_module_is_located():
    with pytest.raises(InputError, match=r"(?s)fails on crops of 64 and 256.*tracker_styles.py, line \d+"):
        adapt_module(OneStream(), read_spec("ostrack", {"template_px": 64}))
