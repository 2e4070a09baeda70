"""ROS 1 bags, ROS 2 bags and MCAP files. Importing this needs the extra `mmsparse[ros]`."""

try:
    import mcap  # noqa: F401
    import rosbags  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"recordings need {error.name} ({error}): pip install 'mmsparse[ros]'"
    ) from error
