"""What every layer uses: options, markers, metrics, checks of input, and the operating system."""
