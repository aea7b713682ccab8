"""Compile schemas.proto to the descriptor that rillet loads: `python tools/build_schemas.py [OUTPUT]`."""

import sys
import tempfile
from pathlib import Path

from google.protobuf import descriptor_pb2
from grpc_tools import protoc

SOURCE = Path(__file__).resolve().parents[1] / "src/rillet/_src/graph/schemas.proto"


def compiled() -> bytes:
    """The serialised `FileDescriptorProto`. Unlike generated code, it suits every protobuf runtime."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "set")
        if protoc.main(["protoc", f"-I{SOURCE.parent}", f"--descriptor_set_out={output}", SOURCE.name]):
            sys.exit(f"{SOURCE} does not compile.")
        [file] = descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file
    return file.SerializeToString(deterministic=True)


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else SOURCE.with_suffix(".binpb")).write_bytes(compiled())
