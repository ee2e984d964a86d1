Tres cuatro tres.
Seis dos dos seis.
Cinco uno dos.
Tres seis.
Cinco cinco cuatro tres.
Seis uno tres cuatro.
Cuatro seis seis.
Cinco uno cuatro tres.
Seis dos tres.
Tres dos tres.
Tres tres cuatro dos.
Uno uno seis.
