"""From images to rows: decoding in parallel, batching, and running a network on a device."""
