"""What a user describes: enums, memory, attributes and errors. Nothing here needs LLVM."""
