"""The radial map, phi(z) = z / |z|^beta."""

from farfield._utils.arrays import spans
from farfield.geometry.devices import DeviceArray, as_array, as_float64, namespace, tile_rows, zeros


def row_squares(rows: DeviceArray) -> DeviceArray:
    """Each row's squared length, summed in float64."""
    xp = namespace(rows)
    squares = zeros((len(rows),), like=rows)
    for span in spans(len(rows), tile_rows(4 * rows.shape[1], like=rows)):
        tile = as_float64(rows[span])
        squares[span] = xp.linalg.vecdot(tile, tile)
    return squares


def row_norms(rows: DeviceArray) -> DeviceArray:
    """Each row's length, in float64."""
    return namespace(rows).sqrt(row_squares(rows))


def radial_scales(norms: DeviceArray, beta: float) -> DeviceArray:
    """|z|^-beta. A zero row stays zero whatever it is multiplied by, so it gets 1."""
    return namespace(norms).where(norms > 0, norms, 1.0) ** -float(beta)


def radial_map(rows: DeviceArray, beta: float) -> DeviceArray:
    """Rows of shape (N, d), each divided by its length to the power `beta`, in float64."""
    rows = as_array(rows)
    return rows * radial_scales(row_norms(rows), beta)[:, None]
