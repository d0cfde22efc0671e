"""From the images and videos in a prompt to frames of patches."""
