"""Camera intrinsics and depth scales, as calibration tools, sensor SDKs and scanning apps save them."""
