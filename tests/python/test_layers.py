import subprocess
import sys

import pytest

from doors import ROOT


@pytest.mark.parametrize(
    ("file", "line", "fault"),
    [
        ("engine/a.h", '#include "kv/context.h"', None),
        ("base/a.h", "#include <span>", None),
        ("sql/a.cpp", "#include <duckdb/main/config.hpp>", None),
        ("python/a.cpp", '#include "sql/host.h"', None),
        ("backend/cpu/a.cpp", "#include <immintrin.h>\n__m256 a;", None),
        ("kv/a.h", '#include "engine/engine.h"', "later layer"),
        ("kv/a.h", "#  include <engine/engine.h>", "later layer"),
        ("kv/a.h", '#include "kv/../engine/engine.h"', "named from src/"),
        ("python/a.cpp", "#include <duckdb.hpp>", "src/sql"),
        ("python/a.cpp", '#include "sql/call.h"', "src/sql"),
        ("sql/host.h", "#include <duckdb.hpp>", "src/sql"),
        ("sql/a.cpp", "#include <nanobind/nanobind.h>", "src/python"),
        ("model/a.cpp", "#include <immintrin.h>", "src/backend"),
        ("model/a.cpp", "auto a = _mm256_setzero_ps();", "src/backend"),
        ("other/a.cpp", "", "not a layer"),
    ],
)
def test_the_layer_check(tmp_path, file, line, fault):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(line)
    command = [sys.executable, ROOT / "tools/check_layers.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == (1 if fault else 0)
    assert (fault or "") in done.stderr
