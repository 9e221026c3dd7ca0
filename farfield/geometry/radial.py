"""The radial map, phi(z) = z / |z|^beta."""

from farfield._utils.arrays import spans
from farfield.geometry.devices import DeviceArray, as_array, as_float64, namespace, tile_rows, zeros


def row_squares(rows: DeviceArray) -> DeviceArray:
    """Compute the squared length (N,) of each row (N, d), in float64."""
    xp = namespace(rows)
    squares = zeros((len(rows),), like=rows)
    for span in spans(len(rows), tile_rows(4 * rows.shape[1], like=rows)):
        tile = as_float64(rows[span])
        squares[span] = xp.linalg.vecdot(tile, tile)
    return squares


def row_norms(rows: DeviceArray) -> DeviceArray:
    """Compute the length (N,) of each row (N, d), in float64."""
    return namespace(rows).sqrt(row_squares(rows))


def radial_scales(norms: DeviceArray, beta: float) -> DeviceArray:
    """Compute |z|^-beta from the lengths |z|. A zero row stays zero at any scale, so it gets 1."""
    return namespace(norms).where(norms > 0, norms, 1.0) ** -float(beta)


def radial_map(rows: DeviceArray, beta: float) -> DeviceArray:
    """Divide each row by its length to the power `beta`, in float64. A zero row stays zero.

    Parameters
    ----------
    rows
        An array or a torch tensor of shape (N, d). The result has the same shape.
    beta
        0 changes nothing, and 1 scales every row to length 1.

    Examples
    --------
    >>> radial_map([[3.0, 4.0]], beta=1).round(9).tolist()
    [[0.6, 0.8]]
    """
    rows = as_array(rows)
    return rows * radial_scales(row_norms(rows), beta)[:, None]
