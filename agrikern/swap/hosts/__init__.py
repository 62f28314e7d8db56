"""What the hosts (YOLOv5, YOLOv7 and ultralytics) need beyond the blocks themselves."""
