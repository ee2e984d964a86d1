Dos seis uno cinco.
Uno seis cinco tres.
Tres cuatro cinco cinco.
Dos uno uno cuatro.
Dos cinco dos.
Dos seis cinco tres.
Cinco seis cuatro.
Cinco tres dos.
