"""The compiler: from a graph to native code."""
