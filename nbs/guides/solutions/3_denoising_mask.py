import torch


def denoising_mask(groups, size, ordinary):
    noisy = groups * size
    mask = torch.zeros(noisy + ordinary, noisy + ordinary, dtype=torch.bool)
    mask[:, noisy:] = True
    for group in range(groups):
        own = slice(group * size, (group + 1) * size)
        mask[own, own] = True
    return mask
