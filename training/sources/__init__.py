"""Readers of the datasets that only training uses: COCO, Pascal VOC, ImageNet DET and VID, and pysot's crops."""
