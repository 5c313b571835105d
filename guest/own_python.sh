#!/run/boxwood-python/bin/sh
# `sys.executable` of Boxwood's own Python. It runs on its own C library, whichever the image has.
unset PYTHONHOME LD_PRELOAD
home=/run/boxwood-python
exec $home/lib/ld-linux-x86-64.so.2 --library-path $home/lib --argv0 $home/bin/python3 $home/lib/python "$@"
