"""A script that writes the points of a LAZ file to its standard output.

Its arguments are the file, the bytes of all its points, and the bytes to unpack at a time. LASzip
unpacks them, or lazrs if the points' position and the LASzip record in hexadecimal follow.
"""

import sys


def main(path: str, total: str, step: str, start: str = "", record: str = "") -> None:
    with open(path, "rb") as file:
        if record:
            import lazrs

            file.seek(int(start))
            unpack = lazrs.LasZipDecompressor(file, bytes.fromhex(record)).decompress_many
        else:
            import laszip

            unpack = laszip.LasUnZipper(file).decompress_into
        for done in range(0, int(total), int(step)):
            points = bytearray(min(int(step), int(total) - done))
            unpack(points)
            sys.stdout.buffer.write(points)


if __name__ == "__main__":
    main(*sys.argv[1:])
