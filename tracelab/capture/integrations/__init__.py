"""What particular parts of torch, and other libraries, need from a recording."""
