"""Stand-ins and repairs for Megatron. Each is switched on by a call, and names its releases."""
