"""Tiny networks of well-known families, for 3x32x32 pictures and 5 classes.

The styles differ on purpose: a tracer has to cope with every way in which people write the same thing.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

INPUT_SHAPE = (3, 32, 32)
CLASSES = 5


def conv_bn(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.ReLU):
    layers = [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)]
    layers.append(nn.BatchNorm2d(outputs))
    if activation is not None:
        layers.append(activation(inplace=True))
    return nn.Sequential(*layers)


def pooled_head(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def mlp(width, hidden):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Dropout(0.1), nn.Linear(hidden, width))


class VGG(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Conv2d(32, 32, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        )
        self.classifier = nn.Sequential(nn.Linear(32 * 4 * 4, 64), nn.ReLU(True), nn.Dropout(), nn.Linear(64, CLASSES))

    def forward(self, x):
        x = self.features(x)
        return self.classifier(x.view(x.size(0), -1))


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if stride != 1 or inputs != outputs:
            self.downsample = conv_bn(inputs, outputs, 1, stride, activation=None)

    def forward(self, x):
        identity = x
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = conv_bn(3, 16, 3, 2)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = nn.Sequential(BasicBlock(16, 16))
        self.layer2 = nn.Sequential(BasicBlock(16, 32, 2), BasicBlock(32, 32))
        self.avgpool = nn.AdaptiveAvgPool2d((1, 1))
        self.fc = nn.Linear(32, CLASSES)

    def forward(self, x):
        x = self.maxpool(self.stem(x))
        x = self.layer2(self.layer1(x))
        return self.fc(torch.flatten(self.avgpool(x), 1))


class PreActBlock(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if stride != 1 else None

    def forward(self, x):
        out = F.relu(self.bn1(x))
        shortcut = x if self.shortcut is None else self.shortcut(out)
        out = self.conv2(F.relu(self.bn2(self.conv1(out))))
        return out + shortcut


class PreActResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3, 2, 1, bias=False)
        self.blocks = nn.Sequential(PreActBlock(16, 16), PreActBlock(16, 32, 2), PreActBlock(32, 32))
        self.bn = nn.BatchNorm2d(32)
        self.linear = nn.Linear(32, CLASSES)

    def forward(self, x):
        out = F.relu(self.bn(self.blocks(self.conv(x))))
        out = F.avg_pool2d(out, 8)
        return self.linear(out.view(-1, 32))


class SqueezeExcitation(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.reduce = nn.Conv2d(width, hidden, 1)
        self.expand = nn.Conv2d(hidden, width, 1)

    def forward(self, x):
        means = x.mean((2, 3), keepdim=True)
        return x * self.expand(self.reduce(means).relu()).sigmoid()


class GroupedBottleneck(nn.Module):
    """The block of ResNeXt, and with a gate that of RegNetY."""

    def __init__(self, inputs, hidden, outputs, stride, groups, gated=False):
        super().__init__()
        self.branch = nn.Sequential(
            conv_bn(inputs, hidden),
            conv_bn(hidden, hidden, 3, stride, groups),
            SqueezeExcitation(hidden, inputs // 4) if gated else nn.Identity(),
            conv_bn(hidden, outputs, activation=None),
        )
        self.shortcut = nn.Identity()
        if stride != 1 or inputs != outputs:
            self.shortcut = conv_bn(inputs, outputs, 1, stride, activation=None)

    def forward(self, x):
        return F.relu(self.shortcut(x) + self.branch(x), inplace=True)


def resnext():
    return nn.Sequential(
        conv_bn(3, 16, 3, 2),
        GroupedBottleneck(16, 16, 32, stride=1, groups=4),
        GroupedBottleneck(32, 32, 64, stride=2, groups=4),
        GroupedBottleneck(64, 32, 64, stride=1, groups=4),
        pooled_head(64),
    )


def regnet_y():
    return nn.Sequential(
        conv_bn(3, 16, 3, 2),
        GroupedBottleneck(16, 24, 24, stride=2, groups=3, gated=True),
        GroupedBottleneck(24, 48, 48, stride=2, groups=6, gated=True),
        GroupedBottleneck(48, 48, 48, stride=1, groups=6, gated=True),
        pooled_head(48),
    )


def bn_conv(inputs, outputs, kernel):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), conv)


class DenseBlock(nn.Module):
    def __init__(self, inputs, growth=16, depth=2):
        super().__init__()
        widths = [inputs + index * growth for index in range(depth)]
        self.layers = nn.ModuleList(nn.Sequential(bn_conv(width, 32, 1), bn_conv(32, growth, 3)) for width in widths)

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet():
    return nn.Sequential(
        conv_bn(3, 16, 3, 2),
        nn.MaxPool2d(2),
        DenseBlock(16),
        bn_conv(48, 24, 1),
        nn.AvgPool2d(2),
        DenseBlock(24),
        nn.BatchNorm2d(56),
        nn.ReLU(),
        pooled_head(56),
    )


def channel_shuffle(x, groups):
    batch, channels, height, width = x.size()
    x = x.view(batch, groups, channels // groups, height, width)
    return x.transpose(1, 2).contiguous().view(batch, -1, height, width)


class ShuffleUnit(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.stride = stride
        half = outputs // 2
        if stride > 1:
            self.left = nn.Sequential(conv_bn(inputs, inputs, 3, stride, inputs, None), conv_bn(inputs, half))
        self.right = nn.Sequential(
            conv_bn(inputs if stride > 1 else half, half),
            conv_bn(half, half, 3, stride, half, None),
            conv_bn(half, half),
        )

    def forward(self, x):
        if self.stride == 1:
            kept, changed = x.chunk(2, dim=1)
            out = torch.cat((kept, self.right(changed)), dim=1)
        else:
            out = torch.cat((self.left(x), self.right(x)), dim=1)
        return channel_shuffle(out, 2)


class ShuffleNetV2(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = conv_bn(3, 16, 3, 2)
        self.units = nn.Sequential(ShuffleUnit(16, 32, 2), ShuffleUnit(32, 32, 1), ShuffleUnit(32, 48, 2))
        self.last = conv_bn(48, 64)
        self.fc = nn.Linear(64, CLASSES)

    def forward(self, x):
        return self.fc(self.last(self.units(self.stem(x))).mean([2, 3]))


class HardGate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc = nn.Sequential(nn.Linear(width, width // 4), nn.ReLU(), nn.Linear(width // 4, width), nn.Hardsigmoid())

    def forward(self, x):
        batch, channels, _, _ = x.shape
        gate = self.fc(F.adaptive_avg_pool2d(x, 1).view(batch, channels))
        return x * gate.view(batch, channels, 1, 1).expand_as(x)


class InvertedResidual(nn.Module):
    def __init__(self, inputs, hidden, outputs, kernel, stride, activation, gated):
        super().__init__()
        self.has_shortcut = stride == 1 and inputs == outputs
        self.block = nn.Sequential(
            conv_bn(inputs, hidden, activation=activation),
            conv_bn(hidden, hidden, kernel, stride, hidden, activation),
            HardGate(hidden) if gated else nn.Identity(),
            conv_bn(hidden, outputs, activation=None),
        )

    def forward(self, x):
        return x + self.block(x) if self.has_shortcut else self.block(x)


def mobilenet_v3():
    return nn.Sequential(
        conv_bn(3, 16, 3, 2, activation=nn.Hardswish),
        InvertedResidual(16, 32, 16, 3, 1, nn.ReLU, gated=False),
        InvertedResidual(16, 48, 24, 3, 2, nn.Hardswish, gated=True),
        InvertedResidual(24, 64, 24, 5, 1, nn.Hardswish, gated=True),
        conv_bn(24, 48, activation=nn.Hardswish),
        nn.AdaptiveAvgPool2d(1),
        nn.Conv2d(48, 64, 1),
        nn.Hardswish(inplace=True),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(64, CLASSES),
    )


class Fire(nn.Module):
    def __init__(self, inputs, squeezed, expanded):
        super().__init__()
        self.squeeze = nn.Conv2d(inputs, squeezed, 1)
        self.expand1 = nn.Conv2d(squeezed, expanded, 1)
        self.expand3 = nn.Conv2d(squeezed, expanded, 3, padding=1)

    def forward(self, x):
        x = self.squeeze(x).relu_()
        return torch.cat([torch.relu(self.expand1(x)), torch.relu(self.expand3(x))], 1)


def squeezenet():
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, 2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        Fire(32, 16, 16),
        Fire(32, 16, 24),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        Fire(48, 16, 32),
        nn.Dropout(),
        nn.Conv2d(64, CLASSES, 1),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


class InceptionBlock(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.single = conv_bn(inputs, 16)
        self.square = nn.Sequential(conv_bn(inputs, 16), conv_bn(16, 16, 3))
        self.factored = nn.Sequential(
            conv_bn(inputs, 16),
            nn.Conv2d(16, 16, (1, 5), padding=(0, 2)),
            nn.ReLU(),
            nn.Conv2d(16, 16, (5, 1), padding=(2, 0)),
            nn.ReLU(),
        )
        self.pooled = conv_bn(inputs, 16)

    def forward(self, x):
        pooled = F.avg_pool2d(x, kernel_size=3, stride=1, padding=1)
        return torch.cat([self.single(x), self.square(x), self.factored(x), self.pooled(pooled)], 1)


class InceptionReduction(nn.Module):
    def __init__(self, inputs, added):
        super().__init__()
        self.conv = conv_bn(inputs, added, 3, 2)

    def forward(self, x):
        return torch.concat([self.conv(x), F.max_pool2d(x, 3, 2, 1)], dim=1)


def inception():
    blocks = [InceptionReduction(16, 24), InceptionBlock(40), nn.MaxPool2d(2), InceptionBlock(64)]
    return nn.Sequential(conv_bn(3, 16, 3, 2), *blocks, pooled_head(64))


class HandWrittenLayerNorm(nn.Module):
    """Normalises over the channels of a (batch, channels, height, width) tensor."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        mean = x.mean(1, keepdim=True)
        variance = (x - mean).pow(2).mean(1, keepdim=True)
        x = (x - mean) / torch.sqrt(variance + 1e-6)
        return self.weight[:, None, None] * x + self.bias[:, None, None]


class LayerNorm2d(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.mlp = mlp(width, 2 * width)
        self.gamma = nn.Parameter(torch.full((width,), 1e-6))

    def forward(self, x):
        out = self.depthwise(x).permute(0, 2, 3, 1)
        out = self.gamma * self.mlp(self.norm(out))
        return x + out.permute(0, 3, 1, 2)


class ConvNeXt(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 4, 4), HandWrittenLayerNorm(16))
        self.stage1 = nn.Sequential(ConvNeXtBlock(16))
        self.stage2 = nn.Sequential(LayerNorm2d(16), nn.Conv2d(16, 32, 2, 2), ConvNeXtBlock(32), ConvNeXtBlock(32))
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, CLASSES)

    def forward(self, x):
        x = self.stage2(self.stage1(self.stem(x)))
        return self.head(self.norm(x.mean((-2, -1))))


class FusedAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x):
        batch, tokens, width = x.shape
        qkv = self.qkv(x).reshape(batch, tokens, 3, self.heads, width // self.heads)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        x = F.scaled_dot_product_attention(q, k, v)
        return self.proj(x.transpose(1, 2).reshape(batch, tokens, width))


class SplitAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.head_width = width // heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.dropout = nn.Dropout(0.1)
        self.out = nn.Linear(width, width)

    def by_head(self, x):
        return x.view(*x.size()[:-1], self.heads, self.head_width).permute(0, 2, 1, 3)

    def forward(self, x):
        q = self.by_head(self.query(x))
        k = self.by_head(self.key(x))
        v = self.by_head(self.value(x))
        scores = torch.matmul(q, k.transpose(-1, -2)) / math.sqrt(self.head_width)
        mixed = self.dropout(scores.softmax(dim=-1)) @ v
        return self.out(mixed.permute(0, 2, 1, 3).contiguous().view(x.size(0), x.size(1), -1))


class TokenMixing(nn.Module):
    def __init__(self, tokens, hidden):
        super().__init__()
        self.mlp = mlp(tokens, hidden)

    def forward(self, x):
        return self.mlp(x.transpose(1, 2)).transpose(1, 2)


class TokenBlock(nn.Module):
    """A pre-norm block of a transformer or an MLP-Mixer: `mixing` works across tokens, the MLP across channels."""

    def __init__(self, mixing):
        super().__init__()
        self.norm1 = nn.LayerNorm(32)
        self.mixing = mixing
        self.norm2 = nn.LayerNorm(32)
        self.mlp = mlp(32, 64)

    def forward(self, x):
        x = x + self.mixing(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 32, 8, 8)
        self.class_token = nn.Parameter(torch.zeros(1, 1, 32))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 17, 32))
        self.blocks = nn.Sequential(*[TokenBlock(FusedAttention(32, 4)) for _ in range(3)])
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, CLASSES)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat((self.class_token.expand(x.shape[0], -1, -1), x), dim=1)
        x = self.norm(self.blocks(x + self.positions))
        return self.head(x[:, 0])


class MeanOverTokens(nn.Module):
    """Cuts a picture into 16 tokens, runs `encoder` on them, and classifies their mean."""

    def __init__(self, encoder, has_positions=True):
        super().__init__()
        self.patches = nn.Conv2d(3, 32, 8, 8)
        self.positions = nn.Parameter(0.02 * torch.randn(16, 32)) if has_positions else None
        self.encoder = encoder
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, CLASSES)

    def forward(self, x):
        x = self.patches(x)
        batch, channels, height, width = x.shape
        x = x.reshape(batch, channels, height * width).permute(0, 2, 1)
        if self.positions is not None:
            x = x + self.positions
        return self.head(self.norm(self.encoder(x)).mean(dim=1))


def vit_split():
    return MeanOverTokens(nn.Sequential(*[TokenBlock(SplitAttention(32, 4)) for _ in range(2)]))


def torch_transformer():
    return MeanOverTokens(nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2))


def mixer():
    return MeanOverTokens(nn.Sequential(*[TokenBlock(TokenMixing(16, 24)) for _ in range(2)]), has_positions=False)


class GatedBlock(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.expand = nn.Conv2d(width, 2 * hidden, 3, padding=1)
        self.project = nn.Conv2d(hidden, width, 1)

    def forward(self, x):
        value, gate = torch.chunk(self.expand(self.norm(x)), 2, dim=1)
        return torch.add(x, self.project(value * torch.sigmoid(gate)))


def group_norm_net():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1),
        nn.GroupNorm(1, 16),
        nn.PReLU(),
        GatedBlock(16, 16),
        nn.Conv2d(16, 32, 3, 2, 1, bias=False),
        nn.GroupNorm(8, 32),
        nn.PReLU(32),
        GatedBlock(32, 24),
        pooled_head(32),
    )


FAMILIES: dict[str, Callable[[], nn.Module]] = {
    "vgg": VGG,
    "resnet": ResNet,
    "preact_resnet": PreActResNet,
    "resnext": resnext,
    "densenet": densenet,
    "regnet_y": regnet_y,
    "shufflenet_v2": ShuffleNetV2,
    "mobilenet_v3": mobilenet_v3,
    "squeezenet": squeezenet,
    "inception": inception,
    "convnext": ConvNeXt,
    "vit": ViT,
    "vit_split": vit_split,
    "torch_transformer": torch_transformer,
    "mixer": mixer,
    "group_norm_net": group_norm_net,
}


@torch.no_grad()
def randomised(module, seed):
    """Redraw all parameters and running statistics from `seed`, and return the module in eval mode.

    As first built, many branches are all but zero and all channels of a norm are alike, which would hide a wrong cut.
    """
    generator = torch.Generator().manual_seed(seed)
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            if isinstance(layer, nn.PReLU):
                parameter.uniform_(0.1, 0.4, generator=generator)
            elif name.endswith("bias"):
                parameter.normal_(0, 0.2, generator=generator)
            elif parameter.ndim == 1:
                # These are the weights of norms, and layer scales.
                parameter.uniform_(0.7, 1.3, generator=generator)
            elif name.endswith("weight"):
                # This variance carries the signal through a deep network at about the same size.
                parameter.normal_(0, math.sqrt(1.5 / parameter[0].numel()), generator=generator)
            else:
                parameter.normal_(0, 0.5, generator=generator)
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.2, generator=generator)
            layer.running_var.uniform_(0.6, 1.4, generator=generator)
    return module.eval()
