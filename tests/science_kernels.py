"""Kernels from outside deep learning. Each function returns a kernel's tensors, at a given size."""

from tvm import te, tirx, topi


def squared(a, b, name="distance"):
    d = te.reduce_axis((0, a.shape[1]), "d")
    return te.compute(
        (a.shape[0], b.shape[0]),
        lambda i, j: te.sum((a[i, d] - b[j, d]) * (a[i, d] - b[j, d]), d),
        name,
    )


def points(n, dims):
    return te.placeholder((n, dims), name="q"), te.placeholder((n + 3, dims), name="p")


def distances(n):
    q, p = points(n, 24)
    return [q, p, squared(q, p)]


def paths(n):
    """One step towards all shortest paths."""
    n = max(n // 4, 101)
    a, b, k = te.placeholder((n, n)), te.placeholder((n, n)), te.reduce_axis((0, n))
    return [a, b, te.compute((n, n), lambda i, j: te.min(a[i, k] + b[k, j], k))]


def nearest_3d(n):
    q, p = points(n, 3)
    return [q, p, topi.min(squared(q, p), 1)]


def closest(n):
    q, p = points(n, 12)
    return [q, p, topi.argmin(squared(q, p), 1)]


def chamfer(n):
    """Both directions, each down to one number."""
    q, p = points(n, 3)
    distance = squared(q, p)
    return [q, p, topi.max(topi.min(distance, 1)) + topi.sum(topi.min(distance, 0))]


def smoothed(n):
    """Two sums over the same weights, and their ratio."""
    (q, p), value = points(n, 5), te.placeholder((n + 3,), name="value")
    weight = topi.exp(-squared(q, p))
    return [q, p, value, topi.sum(weight * value, 1) / topi.sum(weight, 1)]


def forces(n):
    """Coordinates last, a cut-off, and no force of a body on itself."""
    x, r = te.placeholder((n, 3), name="x"), te.reduce_axis((0, n), "r")
    distance = squared(x, x)

    def strength(i, j):
        is_near = tirx.all(i != j, distance[i, j] < 0.7)
        return tirx.if_then_else(is_near, 1 / (distance[i, j] + 0.1), 0.0)

    pull = te.compute((n, n), strength, "pull")
    return [x, te.compute((n, 3), lambda i, c: te.sum(pull[i, r] * (x[r, c] - x[i, c]), r))]


def energy(n):
    x = te.placeholder((n, 3), name="x")
    return [x, topi.sum(1 / topi.sqrt(squared(x, x) + 0.1))]


def potential(n):
    """A grid of results, with no intermediate."""
    atoms, r = te.placeholder((n // 4, 3), name="atoms"), te.reduce_axis((0, n // 4), "r")

    def at(y, x):
        dx, dy = atoms[r, 0] - x.astype("float32") / n, atoms[r, 1] - y.astype("float32") / n
        return te.sum(atoms[r, 2] / te.sqrt(dx * dx + dy * dy + 0.1), r)

    return [atoms, te.compute((n // 8, n // 4), at)]


def repeated(step, source, times):
    result = source
    for _ in range(times):
        result = step(result)
    return [source, result]


def heat_1d(n):
    def step(u):
        return te.compute((u.shape[0] - 2,), lambda x: (u[x] + 2 * u[x + 1] + u[x + 2]) / 4)

    return repeated(step, te.placeholder((n * n,)), 4)


def heat_3d(n):
    def step(u):
        def at(z, y, x):
            sides = u[z, y + 1, x + 1] + u[z + 2, y + 1, x + 1] + u[z + 1, y, x + 1]
            return (
                sides + u[z + 1, y + 2, x + 1] + u[z + 1, y + 1, x] + u[z + 1, y + 1, x + 2]
            ) / 6

        return te.compute([size - 2 for size in u.shape], at)

    return repeated(step, te.placeholder((16 + n // 16, 16 + n // 16, 24 + n // 16)), 3)


def clamped(n):
    def step(u):
        def at(y, x):
            return u[te.max(te.min(y, n - 1), 0), te.max(te.min(x, n - 1), 0)]

        return te.compute(u.shape, lambda y, x: at(y - 2, x) + at(y + 1, x - 1) - at(y, x + 3))

    return repeated(step, te.placeholder((n, n)), 3)


def fixed_border(n):
    def step(u):
        def at(y, x):
            is_inside = tirx.all(y > 0, y < n - 1, x > 0, x < n - 1)
            mean = (u[y - 1, x] + u[y + 1, x] + u[y, x - 1] + u[y, x + 1]) * 0.25
            return tirx.if_then_else(is_inside, mean, u[y, x])

        return te.compute(u.shape, at)

    return repeated(step, te.placeholder((n, n)), 3)


def periodic(n):
    def step(u):
        return te.compute(u.shape, lambda y, x: u[(y + 1) % n, x] - u[y, (x - 1) % n] + u[y, x])

    return repeated(step, te.placeholder((n, n)), 2)


def pyramid(n):
    """Colour planes, padding, windows as reductions, and half the size in each step."""
    taps = te.placeholder((5,), name="taps")

    def step(u):
        u, k, j = topi.nn.pad(u, [0, 2, 2]), te.reduce_axis((0, 5)), te.reduce_axis((-2, 3))
        _, height, width = u.shape
        down = te.compute(
            (3, (height - 4) // 2, width), lambda c, y, x: te.sum(u[c, 2 * y + k, x] * taps[k], k)
        )
        shape = (*down.shape[:2], width - 4)
        return te.compute(shape, lambda c, y, x: te.max(down[c, y, x + j + 2], j))

    return [taps, *repeated(step, te.placeholder((3, n, n)), 2)]


def opening(n):
    """An erosion, and then a dilation."""

    def step(u, extreme):
        v, w = te.reduce_axis((0, 3)), te.reduce_axis((0, 3))
        shape = [size - 2 for size in u.shape]
        return te.compute(shape, lambda y, x: extreme(u[y + v, x + w], [v, w]))

    image = te.placeholder((n, n))
    return [image, step(step(image, te.min), te.max)]


def edges(n):
    """A stage that is a result too, and two more results that share their producers."""
    rgb = te.placeholder((3, n, n))
    grey = te.compute((n, n), lambda y, x: rgb[0, y, x] + 2 * rgb[1, y, x] + rgb[2, y, x])
    soft = te.compute((n - 2, n), lambda y, x: grey[y, x] + grey[y + 1, x] + grey[y + 2, x])
    gx = te.compute((n - 4, n - 2), lambda y, x: soft[y + 1, x + 2] - soft[y + 1, x])
    gy = te.compute((n - 4, n - 2), lambda y, x: soft[y + 2, x + 1] - soft[y, x + 1])
    return [rgb, grey, topi.sqrt(gx * gx + gy * gy), gx * gy]


PAIRS = [distances, paths, nearest_3d, closest, chamfer, smoothed, forces, energy, potential]
STENCILS = [heat_1d, heat_3d, clamped, fixed_border, periodic, pyramid, opening, edges]
