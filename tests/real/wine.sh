#!/usr/bin/env bash
# Windows CPython under Wine, on Debian 12.
#   wine.sh setup          needs micromamba, uv, the network, and: apt install wine wine64 binutils-mingw-w64-x86-64
#   wine.sh python ARGS    runs it, on the X display in WINE_DISPLAY or on none; the exit status is Python's
#   wine.sh stop           ends everything that runs in the prefix
# WINE_LAB is the folder for the interpreter and its packages; WINEPREFIX is made on first use.
set -euo pipefail
LAB=${WINE_LAB:-${XDG_CACHE_HOME:-$HOME/.cache}/wine-python}
export WINEPREFIX=${WINEPREFIX:-$LAB/prefix} WINEARCH=win64 WINEDEBUG=-all LC_ALL=C.UTF-8
export WINEDLLOVERRIDES="mscoree,mshtml=;winemenubuilder.exe,winedbg.exe=d"
unset DISPLAY WAYLAND_DISPLAY
windows_path() { printf 'Z:%s' "${1//\//\\}"; }

case ${1:-} in
setup)
    mkdir -p "$LAB"
    [ -e "$LAB/winpy/python.exe" ] ||
        micromamba create -qy --platform win-64 -p "$LAB/winpy" -c conda-forge python=3.11
    # numpy 2 needs ucrtbase.crealf, which Wine 8 lacks.
    uv pip install -q --python-platform windows --python-version 3.11 --target "$LAB/winsite" \
        -r "$(dirname "$0")/../../pyproject.toml" "numpy<2" rapidocr onnxruntime
    # Wheels built with Rust need bcryptprimitives.ProcessPrng, which it lacks too. RtlGenRandom does the same.
    printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$LAB/prng.def"
    x86_64-w64-mingw32-as -o "$LAB/prng.o" /dev/null
    x86_64-w64-mingw32-ld --shared -e 0 -o "$LAB/winpy/bcryptprimitives.dll" "$LAB/prng.o" "$LAB/prng.def"
    ;;
python)
    shift
    if [ ! -e "$WINEPREFIX/.ready" ]; then
        { wine wineboot -i && wine winecfg -v win10 && wineserver -w; } >/dev/null 2>&1
        touch "$WINEPREFIX/.ready"
    fi
    export WINEPATH="$(windows_path "$LAB/winpy");$(windows_path "$LAB/winpy/Library/bin")"
    export PYTHONPATH=$(windows_path "$LAB/winsite")
    [ -z "${WINE_DISPLAY:-}" ] || export DISPLAY=$WINE_DISPLAY
    exec wine "$LAB/winpy/python.exe" "$@"
    ;;
stop)
    wineserver -k || true
    wineserver -w
    ;;
*)
    sed -n 2,6p "$0"
    exit 2
    ;;
esac
