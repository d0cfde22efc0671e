"""From the images, videos and audio in a prompt to the frames that a tower encodes."""
