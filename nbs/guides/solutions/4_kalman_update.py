import numpy as np


def kalman_update(m, P, z, H, R):
    gain = P @ H.T @ np.linalg.inv(H @ P @ H.T + R)
    return m + gain @ (z - H @ m), P - gain @ H @ P
