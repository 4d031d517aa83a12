"""Tiny networks with the interfaces and quirks of published trackers. `run_frames` makes each one's own calls."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 8


def create_tokens(embedding, crop):
    return embedding(crop).flatten(2).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, tokens):
        query, key, value = self.projection(tokens).view(1, -1, 3, 2, WIDTH // 2).permute(2, 0, 3, 1, 4)
        weights = (4 * query @ key.transpose(2, 3)).softmax(3)
        return tokens + (weights @ value).transpose(1, 2).flatten(2), weights


class OneStream(nn.Module):
    """In the manner of OSTrack with candidate elimination."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Conv2d(3, WIDTH, 16, 16), nn.Conv2d(WIDTH, 5, 3, padding=1)
        self.first, self.second = Attention(), Attention()

    def forward(self, template, search, ce_template_mask=None):
        tokens, weights = self.first(torch.cat([create_tokens(self.embedding, c) for c in (template, search)], 1))
        weights = weights[:, :, :64, 64:]
        if ce_template_mask is not None:
            weights = weights[ce_template_mask[:, None, :, None].expand(-1, 2, -1, 256)].view(1, 2, -1, 256)
        kept = weights.mean((1, 2)).sort(descending=True).indices[:, :180, None].expand(-1, -1, WIDTH)
        tokens, weights = self.second(torch.cat([tokens[:, :64], tokens[:, 64:].gather(1, kept)], 1))
        restored = torch.zeros(1, 256, WIDTH).scatter_(1, kept, tokens[:, 64:])
        score, size, offset = self.head(restored.transpose(1, 2).reshape(1, WIDTH, 16, 16)).split([1, 2, 2], 1)
        maps = {"score_map": score.sigmoid(), "size_map": size.sigmoid(), "offset_map": offset}
        return {"pred_boxes": tokens[:, :1, :4], **maps, "attn": weights, "removed": [kept], "backbone_feat": tokens}

    def run_frames(self, template, online_template, searches):
        mask = torch.zeros(1, 8, 8, dtype=torch.bool)
        mask[0, 3, 3] = True
        outputs = [self(template, search, mask.flatten(1)) for search in searches]
        return [{name: output[f"{name}_map"] for name in ("score", "size", "offset")} for output in outputs]


class ListInput(nn.Module):
    """In the manner of HiT."""

    def __init__(self):
        super().__init__()
        self.embedding, self.attention, self.head = nn.Conv2d(3, WIDTH, 32, 32), Attention(), nn.Linear(WIDTH, 4)

    def forward_backbone(self, images_list):
        return [self.attention(torch.cat([create_tokens(self.embedding, crop) for crop in images_list], 1))[0]]

    def forward_head(self, xz, run_box_head=True):
        boxes = self.head(xz[-1][:, :64].mean(1, keepdim=True)).sigmoid()
        return {"pred_boxes": boxes}, boxes, xz[-1][:, :1]

    def run_frames(self, template, online_template, searches):
        return [{"box": self.forward_head(self.forward_backbone([search, template]))[1]} for search in searches]


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Conv2d(3, WIDTH, 32, 32, bias=False) for _ in range(2))

    def switch_to_deploy(self):
        self.fused = nn.Conv2d(3, WIDTH, 32, 32, bias=False)
        self.fused.weight.data = sum(branch.weight for branch in self.branches)
        del self.branches

    def forward(self, crop):
        return self.fused(crop)


class CachedTemplate(ListInput):
    """In the manner of AsymTrack."""

    def __init__(self):
        super().__init__()
        self.embedding, self.has_template, self.cache = TwoBranches(), False, []

    def switch_to_deploy(self):
        self.embedding.switch_to_deploy()

    def forward_backbone(self, images_list, train):
        if train or not self.has_template:
            self.cache.append(self.attention(create_tokens(self.embedding, images_list[1]))[0])
            self.has_template = True
        return [self.attention(torch.cat([create_tokens(self.embedding, images_list[0]), self.cache[0]], 1))[0]]

    def run_frames(self, template, online_template, searches):
        self.switch_to_deploy()
        return [{"box": self.forward_head(self.forward_backbone([x, template], False))[1]} for x in searches]


class OnlineTemplate(nn.Module):
    """In the manner of MixFormerV2."""

    def __init__(self):
        super().__init__()
        self.embedding, self.attention, self.head = nn.Conv2d(3, WIDTH, 16, 16), Attention(), nn.Linear(WIDTH, 5)

    def forward(self, template, online_template, search, softmax, run_score_head=True):
        tokens = [create_tokens(self.embedding, crop) for crop in (template, online_template, search)]
        mixed = self.attention(torch.cat([tokens[0], 2 * tokens[1], tokens[2]], 1))[0][:, -4:]
        output = self.head(mixed).mean(1, keepdim=True)
        return {"pred_boxes": output[..., :4].sigmoid(), "pred_scores": output[..., 4].view(-1), "reg_tokens": mixed}

    def run_frames(self, template, online_template, searches):
        outputs = [self(template, online_template, search, softmax=True) for search in searches]
        return [{"box": output["pred_boxes"], "score": output["pred_scores"]} for output in outputs]


class Correlation(nn.Module):
    """pysot's interface. Subclasses keep state in `mix_features`."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Conv2d(3, WIDTH, 15, 16)
        self.cls, self.loc = nn.Conv2d(WIDTH, 2, 1), nn.Conv2d(WIDTH, 4, 1)

    def template(self, z):
        self.kernel = self.backbone(z).mean((2, 3), keepdim=True)
        self.reset_state()

    def reset_state(self):
        pass

    def mix_features(self, features):
        return features

    def track(self, x):
        mixed = self.mix_features(self.backbone(x) * self.kernel)
        return {"cls": self.cls(mixed), "loc": self.loc(mixed).exp()}

    def run_frames(self, template, online_template, searches):
        self.template(template)
        return [self.track(search) for search in searches]


class TemporalMemory(Correlation):
    """In the manner of TCTrack, with its tensors in an attribute, a list, and a submodule's buffer."""

    def __init__(self):
        super().__init__()
        self.average = nn.Module()
        self.average.register_buffer("value", torch.ones(WIDTH, 1, 1))
        self.average.register_buffer("count", torch.tensor(0))

    def reset_state(self):
        self.memory, self.history = self.kernel, [torch.zeros(1, WIDTH, 16, 16)] * 2

    def mix_features(self, features):
        self.average.count += 1
        self.average.value.mul_(0.5).add_(features[0].mean((1, 2), keepdim=True))
        mixed = features + self.memory + self.history.pop(0) + self.average.value / self.average.count
        self.history.append(features)
        self.memory, self.unread = F.adaptive_avg_pool2d(mixed, 1).tanh(), mixed
        return mixed


class LazyMemory(Correlation):
    """Its memory does not exist before the first frame, which takes another path."""

    def reset_state(self):
        self.memory = None

    def mix_features(self, features):
        self.memory = features if self.memory is None else 0.7 * self.memory + 0.3 * features
        return self.memory


class PhaseArgument(Correlation):
    """In the manner of SiamFC++."""

    def forward(self, *args, phase="train"):
        if phase == "feature":
            return list(self.backbone(args[0] / 255).mean((2, 3), keepdim=True).split(WIDTH // 2, 1))
        features = self.backbone(args[0] / 255)[..., 1:18, 1:18] * torch.cat(args[1:], 1)
        cls, centerness = self.cls(features).flatten(2).transpose(1, 2).sigmoid().split(1, 2)
        corners = self.loc(features).flatten(2).transpose(1, 2) + torch.tensor([100.0, 100, 200, 200])
        return cls * centerness, corners, cls, centerness, {"features": features}

    def run_frames(self, template, online_template, searches):
        features = self(template, phase="feature")
        outputs = [self(search, *features, phase="track") for search in searches]
        return [{"cls": output[0].transpose(1, 2), "loc": output[1].transpose(1, 2)} for output in outputs]
