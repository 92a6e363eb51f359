"""Appends the footer by which DuckDB recognizes an unsigned C++ extension.

Usage: append_footer.py LIBRARY OUR_VERSION DUCKDB_VERSION
"""

import platform
import sys

library, our_version, duckdb_version = sys.argv[1:]
machine = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
fields = ["", "", "", "CPP", our_version, f"v{duckdb_version}", f"linux_{machine}", "4"]
with open(library, "ab") as file:
    file.writelines(field.encode().ljust(32, b"\0") for field in fields)
    file.write(bytes(256))  # The signature.
