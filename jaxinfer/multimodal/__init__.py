"""From the images, videos and sounds in a prompt to the frames that a tower encodes."""
