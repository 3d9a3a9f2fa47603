"""What every part needs: settings, text, units, sockets and the dynamic linker."""
