"""Networks written against MinkowskiEngine's API alone, which must learn their tasks."""

import torch
import torch.nn.functional as F
from torch import nn

from mmsparse.compat import minkowski as ME


def unit(layer, inputs, outputs, size=3, stride=1, norm=ME.MinkowskiBatchNorm):
    conv = layer(inputs, outputs, kernel_size=size, stride=stride, dimension=3)
    return nn.Sequential(conv, norm(outputs), ME.MinkowskiReLU(inplace=True))


def train(model, loss, steps):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        losses.append(value.item())
    assert all(parameter.grad is not None for parameter in model.parameters())
    return losses


def plate(axis, count=150):
    """Points of a randomly placed thin square that is normal to `axis`."""
    points = torch.rand(count, 3) * 9
    points[:, axis] = 0.5
    return points + torch.randint(-20, 20, (3,))


class UNet(ME.MinkowskiNetwork):
    def __init__(self):
        super().__init__(3)
        self.embed = nn.Sequential(ME.MinkowskiLinear(1, 4), ME.MinkowskiLeakyReLU())
        self.stem = unit(ME.MinkowskiConvolution, 4, 8)
        self.down = unit(ME.MinkowskiConvolution, 8, 8, 2, 2)
        self.block = ME.modules.resnet_block.BasicBlock(8, 8, dimension=self.D)
        self.up = unit(ME.MinkowskiConvolutionTranspose, 8, 8, 2, 2)
        self.head = ME.MinkowskiConvolution(16, 3, kernel_size=1, bias=True, dimension=self.D)

    def forward(self, field):
        skip = self.stem(self.embed(field).sparse())
        return self.head(ME.cat(self.up(self.block(self.down(skip))), skip)).slice(field)


def test_a_unet_on_a_field_labels_each_point_with_its_plate(device):
    def scene():
        items = [torch.cat([plate(axis) for axis in range(3)]) for _ in range(2)]
        points = ME.utils.batched_coordinates(items, torch.float32)
        return ME.TensorField(torch.ones(len(points), 1), points, device=device)

    labels = torch.arange(3, device=device).repeat_interleave(150).repeat(2)
    model = UNet().to(device)
    losses = train(model, lambda: F.cross_entropy(model(scene()).F, labels), 40)
    assert losses[-1] < losses[0] / 3
    assert (model.eval()(scene()).F.argmax(1) == labels).float().mean() > 0.9


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            unit(ME.MinkowskiConvolution, 1, 8),
            ME.MinkowskiMaxPooling(kernel_size=2, stride=2, dimension=3),
            unit(ME.MinkowskiConvolution, 8, 8, norm=ME.MinkowskiInstanceNorm),
        )
        self.average, self.largest = ME.MinkowskiGlobalAvgPooling(), ME.MinkowskiGlobalMaxPooling()
        self.gate = nn.Sequential(ME.MinkowskiLinear(8, 8), ME.MinkowskiSigmoid())
        self.scale = ME.MinkowskiBroadcastMultiplication()
        self.head = ME.MinkowskiLinear(16, 3)

    def forward(self, x):
        x = self.body(x)
        x = self.scale(x, self.gate(self.average(x)))
        return self.head(ME.cat(self.average(x), self.largest(x))).F


def test_a_classifier_tells_which_way_a_plate_faces(device):
    def batch(size):
        labels = torch.randint(3, (size,))
        cells = [ME.utils.sparse_quantize(plate(int(axis))) for axis in labels]
        coords, features = ME.utils.sparse_collate(cells, [torch.ones(len(c), 1) for c in cells])
        return ME.SparseTensor(features, coords, device=device), labels.to(device)

    def loss():
        x, labels = batch(9)
        return F.cross_entropy(model(x), labels)

    model = Classifier().to(device)
    losses = train(model, loss, 50)
    assert losses[-1] < losses[0] / 3
    x, labels = batch(30)
    assert (model.eval()(x).argmax(1) == labels).float().mean() > 0.9


class Completion(nn.Module):
    """Encodes to stride 4, then twice grows sites and prunes those that it takes for empty."""

    def __init__(self, width=16):
        super().__init__()
        conv, grow = ME.MinkowskiConvolution, ME.MinkowskiGenerativeConvolutionTranspose
        self.encoder = nn.Sequential(
            unit(conv, 1, width, 2, 2), unit(conv, width, width, 2, 2), unit(conv, width, width)
        )
        self.growers = nn.ModuleList(unit(grow, width, width, 2, 2) for _ in range(2))
        self.judges = nn.ModuleList(conv(width, 1, 1, bias=True, dimension=3) for _ in range(2))
        self.prune = ME.MinkowskiPruning()

    def forward(self, x, target_key=None):
        x, manager, loss = self.encoder(x), x.coordinate_manager, 0
        for grower, judge in zip(self.growers, self.judges, strict=True):
            x = grower(x)
            logits = judge(x).F[:, 0]
            keep = logits > 0
            if target_key is not None:
                strided = manager.stride(target_key, x.tensor_stride)
                wanted = torch.zeros_like(keep)
                for pairs in manager.kernel_map(x.coordinate_map_key, strided, 1, 1).values():
                    wanted[pairs[0].long()] = True
                loss = loss + F.binary_cross_entropy_with_logits(logits, wanted.float())
                keep |= wanted
            x = self.prune(x, keep)
        return x, loss


def test_a_generative_network_fills_in_a_plate(device):
    def batch():
        square = torch.cartesian_prod(torch.arange(8), torch.arange(8))
        items = [
            F.pad(square, (0, 1), value=height).roll(axis, 1)
            for axis in range(3)
            for height in (-3, 2)
        ]
        whole = ME.utils.batched_coordinates(items).to(device)
        seen = whole[torch.rand(len(whole)) < 0.5]
        return ME.SparseTensor(torch.ones(len(seen), 1, device=device), seen), whole

    def loss():
        x, whole = batch()
        key, _ = x.coordinate_manager.insert_and_map(whole, string_id="target")
        return model(x, key)[1]

    model = Completion().to(device)
    losses = train(model, loss, 80)
    assert losses[-1] < losses[0] / 5
    x, whole = batch()
    got, want = ({*map(tuple, c.tolist())} for c in (model.eval()(x)[0].C, whole))
    assert len(x) < 0.6 * len(want) and len(got & want) > 0.85 * len(got | want)
