"""What the rocm and cuda backends share. Importing it loads no GPU library."""
