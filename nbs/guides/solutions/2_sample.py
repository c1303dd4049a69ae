import torch


def sample(features, points, weights):
    height, width, _ = features.shape
    x, y = (points * torch.tensor([width, height]) - 0.5).T  # in cells, so that centres are whole numbers
    # Every cell gets a share, which is zero but for the nearest four. Cells beyond the map are simply not there.
    across = (1 - (x[:, None] - torch.arange(width)).abs()).clamp(min=0)  # [K, width]
    down = (1 - (y[:, None] - torch.arange(height)).abs()).clamp(min=0)  # [K, height]
    return torch.einsum("k,kh,kw,hwc->c", weights, down, across, features)
