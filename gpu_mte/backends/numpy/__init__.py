"""The definition of each kernel, which needs no compiling. Those written with `backend.xp` also serve on a device."""
