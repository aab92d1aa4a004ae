"""VS-LFAFE as somebody else might write it: other names, and other spellings of every move."""

import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

FLIPS = {
    "flip": lambda x, axes: torch.flip(x, axes),
    "rot90": lambda x, axes: {
        (2,): lambda: torch.rot90(x.transpose(2, 3), 1, (2, 3)),
        (3,): lambda: torch.rot90(x, 1, (2, 3)).transpose(2, 3),
        (2, 3): lambda: torch.rot90(x, 2, (2, 3)),
    }[tuple(axes)](),
    "index": lambda x, axes: (
        FLIPS["index"](x.index_select(axes[0], torch.arange(x.size(axes[0]) - 1, -1, -1)), axes[1:])
        if axes
        else x
    ),
}


def sai_to_macpi(x, a, style):
    rows, columns = x.shape[2:]
    h, w = rows // a, columns // a
    if style == "flip":
        views = [x[:, :, u * h : u * h + h, v * w : v * w + w] for u in range(a) for v in range(a)]
        return F.pixel_shuffle(torch.cat(views, 1), a)
    if style == "rot90":
        macpi = torch.zeros_like(x)
        for u in range(a):
            for v in range(a):
                macpi[:, :, u::a, v::a] = x[:, :, u * h : u * h + h, v * w : v * w + w]
        return macpi
    tall = torch.cat([x[:, :, y::h] for y in range(h)], 2)
    return torch.cat([tall[:, :, :, column::w] for column in range(w)], 3)


def macpi_to_sai(x, a):
    return torch.cat([torch.cat([x[:, :, u::a, v::a] for v in range(a)], 3) for u in range(a)], 2)


class Angular(nn.Module):
    def __init__(self, c, a, style):
        super().__init__()
        self.a, self.style = a, style
        self.kinds = nn.ModuleList(
            nn.Sequential(nn.Conv2d(c, c, 2, a, bias=False), nn.LeakyReLU(0.1, inplace=True))
            for _ in range(4)
        )

    def forward(self, x):
        a, flip, found = self.a, FLIPS[self.style], []
        for u in range(a):
            for v in range(a):
                axes = [axis for axis, view in ((2, u), (3, v)) if view == a - 1]
                turned = flip(x, axes) if axes else x
                result = self.kinds[2 * (u == a - 1) + (v == a - 1)](
                    turned[:, :, u % (a - 1) :, v % (a - 1) :]
                )
                found.append(flip(result, axes) if axes else result)
        if self.style == "flip":
            return F.pixel_shuffle(torch.cat(found, 1), a)
        b, c, h, w = found[0].shape
        woven = torch.stack(found, -1).view(b, c, h, w, a, a).permute(0, 1, 2, 4, 3, 5)
        return woven.reshape(b, c, h * a, w * a)


class Net(nn.Module):
    def __init__(self, a=2, style="flip", c=4, out=7):
        super().__init__()
        self.a, self.style, self.out = a, style, out
        self.head = nn.Conv2d(1, c, 3, 1, a, a)
        self.spa = nn.Sequential(
            nn.Conv2d(c, c, 3, 1, a, a), nn.PReLU(c), nn.Conv2d(c, c, 3, 1, a, a)
        )
        self.ang1, self.ang2 = Angular(c, a, style), Angular(c, a, style)
        self.mix = nn.Conv2d(3 * c, c, 1)
        self.fc = nn.Sequential(nn.Linear(c, 2), nn.ReLU(), nn.Linear(2, c), nn.Sigmoid())
        self.tail = nn.Sequential(
            nn.Conv2d(c, c, a, a),
            nn.Conv2d(c, c * out * out, 1),
            nn.PixelShuffle(out),
            nn.Conv2d(c, 1, 1),
        )

    def forward(self, sai):
        x = self.head(sai_to_macpi(sai, self.a, self.style) - 0.5)
        first = self.ang1(x)
        y = self.mix(torch.cat([self.spa(x), first, self.ang2(first)], 1))
        y = y * self.fc(y.flatten(2).mean(-1))[:, :, None, None].expand_as(y) + x
        return macpi_to_sai(self.tail(y), self.out)


def parallel():
    return nn.DataParallel(Net())
