#!/usr/bin/env bash
# A private GNOME Wayland desktop with XWayland and the accessibility bus. It needs no GPU and no screen.
#   wayland.sh start FOLDER    starts it; `. FOLDER/env` then joins it
#   wayland.sh stop FOLDER     ends what `start` started
# On Debian 12: apt install --no-install-recommends gnome-shell xwayland libgl1-mesa-dri at-spi2-core dbus
set -Eeuo pipefail
folder=$(realpath -m "${2:?give start or stop, and a folder}")

stop() { # Each daemon leads its own process group. The shell leaves its X displays behind.
    [[ -f $folder/pids ]] || return 0
    for pid in $(tac "$folder/pids"); do
        kill -- "-$pid" 2>/dev/null || true
        for lock in $(grep -lsx " *0*$pid" /tmp/.X*-lock); do
            rm -f "$lock" "/tmp/.X11-unix/X${lock//[^0-9]/}"
        done
    done
    rm -f "$folder/pids" "$folder/env"
}

spawn() {
    setsid "$@" </dev/null >>"$folder/log" 2>&1 &
    echo $! >>"$folder/pids"
}

await() {
    for _ in $(seq 600); do
        "$@" >/dev/null 2>&1 && return
        sleep 0.1
    done
    echo "timed out on: $* (see $folder/log)" >&2
    return 1
}

if [[ $1 == stop ]]; then
    stop
    exit
fi
[[ ! -f $folder/pids ]] || { echo "already started: $folder" >&2 && exit 1; }
mkdir -p "$folder"/{run,config/glib-2.0/settings}
chmod 700 "$folder/run"
: >"$folder/log"
trap stop ERR

cat >"$folder/config/glib-2.0/settings/keyfile" <<END
[org/gnome/desktop/interface]
enable-animations=false
[org/gnome/desktop/session]
idle-delay=uint32 0
[org/gnome/shell]
welcome-dialog-last-shown-version='999'
END
# The system bus is an empty stand-in, without which the shell does not start.
cat >"$folder/env" <<END
unset DISPLAY XAUTHORITY NO_AT_BRIDGE AT_SPI_BUS_ADDRESS GTK_A11Y GDK_BACKEND QT_QPA_PLATFORM
export WAYLAND_DISPLAY=wayland-0 XDG_SESSION_TYPE=wayland XDG_CURRENT_DESKTOP=GNOME XDG_RUNTIME_DIR="$folder/run"
export DBUS_SESSION_BUS_ADDRESS="unix:path=$folder/run/bus" DBUS_SYSTEM_BUS_ADDRESS="unix:path=$folder/run/system"
export XDG_CONFIG_HOME="$folder/config" XDG_CACHE_HOME="$folder/cache" XDG_DATA_HOME="$folder/data"
export XDG_STATE_HOME="$folder/state" LC_ALL=C.UTF-8 GSETTINGS_BACKEND=keyfile GIO_USE_VFS=local
export GSK_RENDERER=cairo GTK_USE_PORTAL=0
END
. "$folder/env"
export HOME=$folder

spawn dbus-daemon --session --nofork --address="$DBUS_SYSTEM_BUS_ADDRESS"
spawn dbus-daemon --session --nofork --address="$DBUS_SESSION_BUS_ADDRESS"
await test -S "$folder/run/bus" -a -S "$folder/run/system"
spawn gnome-shell --headless --wayland --virtual-monitor 1600x1000 --wayland-display wayland-0
await grep -q 'GNOME Shell started' "$folder/log"
display=$(grep -oP 'Using public X11 display \K:\d+' "$folder/log")
echo "export DISPLAY=$display XAUTHORITY=$(echo "$folder"/run/.mutter-Xwaylandauth.*)" >>"$folder/env"
# The shell starts in its overview, where no window has the focus.
dbus-send --session --print-reply --dest=org.gnome.Shell /org/gnome/Shell org.freedesktop.DBus.Properties.Set \
    string:org.gnome.Shell string:OverviewActive variant:boolean:false >/dev/null
