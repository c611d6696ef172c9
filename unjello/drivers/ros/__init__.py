"""ROS bags, and ROS 2 topics over DDS. Neither needs a ROS installation."""
