"""The reprojection of a depth camera's map into the view of a colour camera."""

import numpy as np

from ..geometry import distort_coordinates
from ..intrinsics.calibration import CameraCalibration, rescale_camera
from ..types import Depth

SAME_VIEW_TOLERANCE = 0.01
"""Largest difference of intrinsics, as a fraction of the image size, between two streams of one view."""


def has_same_view(first: CameraCalibration, second: CameraCalibration) -> bool:
    """Return whether two cameras have the same intrinsics, apart from their resolution."""
    sizes = (first.size, second.size) if first.size and second.size else ((1, 1), (1, 1))
    matrices = [
        np.reshape(c.matrix, (3, 3))[:2] / [[size[1]], [size[0]]]
        for c, size in zip((first, second), sizes, strict=True)
    ]
    return np.allclose(matrices[0], matrices[1], rtol=SAME_VIEW_TOLERANCE, atol=SAME_VIEW_TOLERANCE)


class DepthRegistration:
    """Maps depth images to the colour camera. Where two points project to one pixel, the nearer is kept."""

    def __init__(self, depth: CameraCalibration, color: CameraCalibration, transform: np.ndarray) -> None:
        """`transform` (4, 4) maps points in metres from the depth camera's optical frame to the colour camera's."""
        self._depth, self._color, self._transform = depth, color, transform.astype(np.float32)
        self._rays_by_size: dict[tuple[int, int], np.ndarray] = {}

    def register_depth(self, depth: Depth, image_size: tuple[int, int]) -> Depth:
        """Return `depth` as seen by the colour camera, at no higher angular resolution than it was measured."""
        depth_size = depth.values.shape[0], depth.values.shape[1]
        camera = self._color.fit_to_image(image_size)
        scale = min(1.0, self._depth.fit_to_image(depth_size).fx / camera.fx)
        height, width = round(image_size[0] * scale), round(image_size[1] * scale)
        camera = rescale_camera(camera, image_size, (height, width))
        metres = depth.values.ravel() * np.float32(1 / depth.per_metre)
        x, y, z = self._get_rotated_rays(depth_size) * metres + self._transform[:3, 3:]
        is_visible = (metres > 0) & (z > 0)
        x, y, z = x[is_visible], y[is_visible], z[is_visible]
        x, y = distort_coordinates(x / z, y / z, self._color.distortion)
        columns, rows = np.rint(camera.fx * x + (camera.cx or 0)), np.rint(camera.fy * y + (camera.cy or 0))
        is_inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
        nearest = np.full(height * width, np.inf, np.float32)
        np.minimum.at(nearest, rows[is_inside].astype(int) * width + columns[is_inside].astype(int), z[is_inside])
        values = np.where(nearest < np.inf, nearest * np.float32(depth.per_metre), 0).reshape(height, width)
        if depth.values.dtype == np.uint16:
            values = np.where(values < 65535, np.rint(values), 0).astype(np.uint16)
        return Depth(values, depth.per_metre)

    def _get_rotated_rays(self, size: tuple[int, int]) -> np.ndarray:
        """Return the float32 (3, H * W) point at depth 1 of each depth pixel, in the colour camera's axes."""
        if size not in self._rays_by_size:
            camera = self._depth.fit_to_image(size)
            rows, columns = np.indices(size).reshape(2, -1)
            points = np.stack([(columns - (camera.cx or 0)) / camera.fx, (rows - (camera.cy or 0)) / camera.fy], axis=1)
            if any(self._depth.distortion):
                import cv2

                coefficients = np.array((*self._depth.distortion, *[0.0] * 8)[:8])
                points = cv2.undistortPoints(points[:, None], np.eye(3), coefficients)[:, 0]
            rays = np.vstack([points.T, np.ones(len(points))]).astype(np.float32)
            self._rays_by_size[size] = self._transform[:3, :3] @ rays
        return self._rays_by_size[size]
