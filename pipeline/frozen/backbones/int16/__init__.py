"""Matrix products, convolutions and attention in 16-bit integers, for CPUs with AVX2.

`vpmaddwd` multiplies 16 pairs of int16 where a float32 FMA multiplies 8. Unlike int8, int16 is accurate enough for
attention and for DINOv2's outlier channels without calibration data. Operands are scaled so that no sum overflows.
"""
