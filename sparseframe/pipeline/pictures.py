"""Small pictures of a mask, to embed in a page."""

import base64
import struct
import zlib

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

ROWS, COLUMNS = 16, 48


def corner(kept: Tensor) -> Tensor:
    """The first weights of a bool matrix, one to a pixel."""
    return kept[:ROWS, :COLUMNS].float()


def overview(kept: Tensor) -> Tensor:
    """The density of each region of the whole matrix."""
    return adaptive_avg_pool2d(kept[None].float(), (min(len(kept), ROWS), min(kept.shape[1], COLUMNS)))[0]


def data_uri(densities: Tensor) -> str:
    """A grey PNG in which 1 is dark and 0 is white."""

    def chunk(kind: bytes, content: bytes) -> bytes:
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    height, width = densities.shape
    lines = torch.nn.functional.pad((255 - 215 * densities).round().to(torch.uint8), (1, 0))  # a filter of 0 on each
    header, pixels = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), zlib.compress(lines.numpy().tobytes())
    image = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"
