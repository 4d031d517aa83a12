"""A minimal ROS 2 node that tracks one target.

    python3 tracker_node.py --ros-args -p bundle:=my.bundle -r image:=/camera/image_raw

It subscribes to `image` (sensor_msgs/Image) and `target` (sensor_msgs/RegionOfInterest, in the latest image). It
publishes `track` (vision_msgs/Detection2DArray), which is empty while there is no target or the target is lost.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from siamedge.runtime import SiamEdgeError, Tracker, TrackingResult

# The tracker's pixel format, the element type and the channel count of each ROS encoding.
ENCODINGS = {
    "bgr8": ("bgr", "u1", 3),
    "bgra8": ("bgr", "u1", 4),
    "rgb8": ("rgb", "u1", 3),
    "rgba8": ("rgb", "u1", 4),
    "mono8": ("bgr", "u1", 1),
    "mono16": ("bgr", "u2", 1),
    "nv12": ("nv12", "u1", 1),
}


def decode_image(message: Any) -> tuple[str, np.ndarray]:
    """Return the pixel format of a sensor_msgs/Image, and a view of its pixels without the rows' padding."""
    if message.encoding not in ENCODINGS:
        raise ValueError(f"The image encoding is {message.encoding!r}. Publish one of {', '.join(ENCODINGS)}.")
    pixel_format, element_type, channel_count = ENCODINGS[message.encoding]
    row_count = message.height * 3 // 2 if pixel_format == "nv12" else message.height
    if len(message.data) != row_count * message.step:
        raise ValueError(f"The image has {len(message.data)} bytes, but {row_count} rows with step={message.step}.")
    dtype = np.dtype((">" if message.is_bigendian else "<") + element_type)
    strides = (message.step, channel_count * dtype.itemsize, dtype.itemsize)
    pixels = np.ndarray((row_count, message.width, channel_count), dtype, message.data, strides=strides)
    return pixel_format, pixels.astype(element_type, copy=False)


class TargetFollower:
    """The node's logic. It reads only the messages' fields, so it runs without ROS."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._frame, self._has_target = tracker, None, False

    def handle_image(self, message: Any) -> TrackingResult | None:
        """Return the result for an image, or None if there is no target or it is lost."""
        self._tracker.pixel_format, self._frame = decode_image(message)
        if not self._has_target:
            return None
        self._tracker.rescale(self._frame)  # It does nothing while the resolution is unchanged.
        result = self._tracker.update(self._frame)
        return None if result.state == "lost" else result

    def handle_target(self, region: Any) -> None:
        """Start tracking `region` of the latest image. An empty region stops the tracking."""
        if region.width and region.height:
            if self._frame is None:
                raise ValueError("A target arrived before the first image.")
            self._tracker.init(self._frame, (region.x_offset, region.y_offset, region.width, region.height))
        self._has_target = bool(region.width and region.height)


def main() -> None:
    import rclpy
    from rclpy.qos import QoSProfile, ReliabilityPolicy
    from sensor_msgs.msg import Image, RegionOfInterest
    from vision_msgs.msg import Detection2D, Detection2DArray, ObjectHypothesisWithPose

    rclpy.init()
    node = rclpy.create_node("siamedge_tracker")
    publisher = node.create_publisher(Detection2DArray, "track", 10)

    def publish_track(image: Image) -> None:
        message = Detection2DArray(header=image.header)
        if result := follower.handle_image(image):
            detection, hypothesis = Detection2D(header=image.header), ObjectHypothesisWithPose()
            (x, y, w, h), box = result.box, detection.bbox
            box.center.position.x, box.center.position.y, box.size_x, box.size_y = x + w / 2, y + h / 2, w, h
            hypothesis.hypothesis.class_id, hypothesis.hypothesis.score = result.state.value, result.confidence
            detection.results.append(hypothesis)
            message.detections.append(detection)
        publisher.publish(message)

    def log_errors(callback: Callable[[Any], None]) -> Callable[[Any], None]:
        def run_callback(message: Any) -> None:
            try:
                callback(message)
            except (SiamEdgeError, ValueError) as error:
                node.get_logger().error(str(error), throttle_duration_sec=1.0)

        return run_callback

    with Tracker(node.declare_parameter("bundle", "tracker.bundle").value) as tracker:
        follower = TargetFollower(tracker)
        # With a depth of 1, a slow tracker skips images instead of falling behind.
        latest_only = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
        node.create_subscription(Image, "image", log_errors(publish_track), latest_only)
        node.create_subscription(RegionOfInterest, "target", log_errors(follower.handle_target), 10)
        rclpy.spin(node)


if __name__ == "__main__":
    main()
