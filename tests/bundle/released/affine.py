def affine(x, scale, shift):
    return x * scale + shift
