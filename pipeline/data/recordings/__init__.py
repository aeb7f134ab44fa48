"""RGB-D recordings as sensor software saves them: directories, videos beside depth maps, and ROS bags."""
