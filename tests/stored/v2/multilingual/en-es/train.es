Cinco seis seis.
Seis tres cinco.
Seis cuatro seis seis.
Dos cuatro uno.
Tres dos cuatro.
Dos cuatro seis.
Cinco uno tres tres.
Seis seis uno.
Uno seis tres uno.
Tres cuatro dos dos.
Cuatro cinco uno dos.
Dos tres seis uno.
Seis cuatro dos cuatro.
Uno tres tres.
Cuatro cinco cinco.
Cinco dos cuatro.
Cinco dos tres cuatro.
Cinco cuatro.
Cinco seis tres uno.
Cinco cuatro uno tres.
Cinco tres uno cinco.
Seis dos dos tres.
Cuatro uno dos.
Cuatro cuatro.
Tres cuatro tres tres.
Cinco seis dos tres.
Tres cinco cuatro cuatro.
Dos seis uno seis.
Tres cinco.
Cinco uno uno.
Dos dos dos.
Cinco dos dos dos.
Uno dos dos dos.
Seis cinco dos tres.
Dos uno cinco.
Uno.
Uno cinco uno.
Seis tres dos.
Seis cinco.
Dos uno cuatro.
Seis tres seis seis.
Uno tres cinco seis.
Tres cuatro cinco.
Seis cuatro uno cinco.
Dos cuatro cinco cinco.
Uno tres seis cinco.
Seis tres seis.
Dos seis dos.
Dos tres seis tres.
Tres seis cinco dos.
Cuatro uno cinco.
Seis tres cuatro uno.
Cuatro.
Seis dos cuatro uno.
Dos cinco cuatro uno.
Cuatro dos uno.
Uno dos seis uno.
Cinco cinco seis.
Dos seis uno.
Cinco cuatro dos uno.
Uno uno uno uno.
Cuatro cinco tres uno.
Uno uno tres.
Cuatro tres cuatro seis.
Dos dos cinco uno.
Seis seis cuatro.
Cinco seis seis seis.
Cinco cuatro cinco cinco.
Dos.
Seis dos tres cuatro.
Tres tres uno.
Tres tres cuatro.
Cuatro cinco cuatro cinco.
Seis cinco cinco.
Cinco dos tres.
Cuatro tres cuatro dos.
Cinco.
Tres cuatro seis tres.
Tres dos dos.
Cinco dos uno.
Tres tres seis seis.
Cuatro cinco dos dos.
Cinco dos cuatro tres.
Tres cinco dos.
Cuatro dos cinco cuatro.
Tres cinco tres.
Cuatro tres.
Cinco cuatro cuatro uno.
Uno uno cinco.
Dos cinco cinco.
Cuatro seis uno seis.
Tres tres cinco.
Cinco tres uno.
Cuatro cuatro tres tres.
Cinco cinco.
Dos cuatro.
Cuatro seis cuatro seis.
Dos cuatro cuatro seis.
Dos tres cinco.
Dos cuatro cinco.
Uno cuatro cinco tres.
Seis cinco uno seis.
Cinco uno cuatro.
Cinco uno cuatro cinco.
Dos tres uno.
Dos cuatro uno cuatro.
Cuatro seis seis tres.
Uno seis cinco seis.
Seis uno seis uno.
Tres uno uno.
Dos cinco seis.
Cuatro seis seis uno.
Uno cinco cuatro.
Uno tres seis dos.
Cuatro cuatro uno tres.
Cuatro seis dos.
Seis uno seis cuatro.
Tres uno cinco.
Seis cinco tres.
Tres seis dos seis.
Cinco seis tres.
Uno tres uno tres.
Cuatro dos tres cuatro.
Cuatro uno uno dos.
Tres seis cinco cinco.
Seis cuatro cinco dos.
Cuatro cinco uno cinco.
Seis cinco uno cinco.
Uno cuatro uno dos.
Uno cuatro tres.
Tres tres uno tres.
Uno seis uno uno.
Seis seis cinco.
Cinco dos tres dos.
Dos cuatro uno tres.
Uno tres tres dos.
Cinco dos cinco.
Dos cuatro tres uno.
Tres.
Cinco cinco uno.
Dos tres dos seis.
Tres tres dos cuatro.
Tres uno cinco dos.
Uno seis uno.
Cinco tres cinco.
Uno seis tres dos.
Cuatro uno tres.
Cinco tres cuatro.
Tres tres dos.
Dos seis.
Tres tres seis.
Dos dos uno.
Cinco cinco cinco tres.
Cuatro seis uno.
Cinco seis dos.
Seis cinco tres dos.
Cuatro seis dos seis.
Uno cinco cuatro dos.
Tres seis cinco.
Uno tres seis seis.
Uno cinco dos cuatro.
Tres seis uno.
Seis seis cuatro dos.
Seis uno tres.
Tres cinco cuatro cinco.
Cinco uno cinco seis.
Seis uno cuatro uno.
Cinco cinco seis uno.
Tres seis cuatro tres.
Dos tres cuatro.
Seis cuatro cuatro dos.
Cuatro cinco tres cinco.
Cuatro seis cuatro.
Dos cinco.
Uno uno uno.
Uno dos tres.
Cuatro tres uno.
Seis dos.
Seis cinco seis.
Uno seis seis.
Dos tres dos cuatro.
Cinco dos seis.
Cinco cuatro cuatro.
Uno tres seis cuatro.
Seis seis tres.
Uno dos tres uno.
Dos seis seis tres.
Cuatro cuatro cinco.
Tres uno.
Dos dos cuatro.
Cinco uno seis dos.
Cinco dos uno cuatro.
Cuatro uno.
Dos tres cinco seis.
Tres seis cuatro dos.
Cuatro uno seis cinco.
Uno tres.
Cinco tres.
Cuatro dos dos uno.
Cinco seis cinco.
Uno uno.
Tres cuatro dos.
Tres cuatro dos seis.
Uno cuatro cinco cuatro.
Uno cuatro dos.
Tres tres.
Cuatro cuatro uno cinco.
Cuatro cuatro tres uno.
Seis dos cinco.
Uno dos cuatro.
Seis.
Dos uno tres.
Dos seis cuatro.
Dos dos.
Cinco dos seis dos.
Dos cinco dos cuatro.
Uno uno cuatro seis.
Tres cuatro.
Seis uno uno cinco.
Seis cuatro dos cinco.
Cinco seis.
Cinco tres dos cuatro.
Cuatro cinco cinco cuatro.
Cinco tres cinco tres.
Cuatro seis uno tres.
Cuatro seis seis seis.
Seis uno uno.
Cuatro dos.
Tres dos seis tres.
Dos cinco cuatro.
Tres tres tres tres.
Seis uno.
Cuatro dos cuatro uno.
Seis seis.
Cinco seis uno.
Cuatro tres tres.
Seis seis seis cuatro.
Cinco cuatro uno seis.
Tres tres tres.
Seis cuatro seis.
Dos cinco tres uno.
Dos seis seis.
Seis dos dos.
Cuatro seis cinco.
Seis dos cinco uno.
Cuatro cuatro dos.
Seis uno cinco.
Uno cinco tres cuatro.
Dos dos tres uno.
Uno dos seis dos.
Dos cinco tres.
Uno dos.
Uno dos uno.
Cinco seis tres dos.
Uno dos dos seis.
Cuatro uno dos tres.
Seis seis cinco seis.
Cinco cuatro dos tres.
Tres dos dos cinco.
Cuatro tres dos dos.
Cinco cinco cinco cinco.
Cuatro tres uno seis.
Cinco cuatro dos.
Uno cinco.
Tres cuatro cuatro.
Seis dos uno dos.
Cuatro dos cuatro.
Seis cuatro uno tres.
Seis uno dos dos.
Seis tres tres tres.
Uno uno dos.
Cinco tres seis.
Seis tres.
Uno seis dos.
Cuatro cinco uno.
Uno seis cinco.
Cinco dos.
Dos cuatro dos.
Cuatro cinco.
Uno cinco seis.
Tres seis dos.
Uno tres cinco.
Cuatro seis uno uno.
Uno cinco dos tres.
Cuatro seis.
Tres uno tres.
Seis uno cuatro.
Cinco uno tres.
Cinco dos cuatro uno.
Seis cinco seis tres.
Seis cinco dos.
Cinco cinco uno uno.
Uno dos cinco dos.
Uno cuatro cinco uno.
Cinco dos dos tres.
Tres uno dos cinco.
Uno seis.
Cuatro uno seis.
Seis cuatro tres.
Seis dos cuatro seis.
Uno cinco cinco cinco.
Cuatro cuatro seis cinco.
Cinco cinco cuatro cuatro.
Cinco uno seis.
Tres cuatro seis dos.
Cinco cuatro cinco.
Cinco seis uno cinco.
Uno cuatro.
Dos cinco cuatro tres.
Seis cinco dos uno.
Dos dos cinco tres.
Cinco uno.
Cinco seis cuatro tres.
Dos dos cinco.
Seis dos uno.
Dos seis tres.
Tres uno seis.
Cuatro uno dos cinco.
Tres dos seis.
Uno seis seis tres.
Dos dos cinco cuatro.
Cuatro cinco uno uno.
Dos uno.
Cuatro seis seis cinco.
Seis seis tres uno.
Tres uno dos seis.
Seis cuatro cinco.
Tres tres tres seis.
Tres seis seis uno.
Cinco tres cuatro cinco.
Dos seis cuatro uno.
Dos dos seis.
Uno dos dos uno.
Cuatro cinco cuatro seis.
Uno seis tres tres.
Dos seis seis cinco.
Tres tres cinco cinco.
Cuatro tres cinco dos.
Tres uno cuatro.
Tres seis seis tres.
Uno dos cuatro cuatro.
Uno seis seis seis.
Seis dos seis seis.
Cuatro uno uno.
Cuatro seis tres seis.
Dos cinco seis dos.
Tres seis uno cuatro.
Seis uno cuatro dos.
Uno seis cuatro.
Tres cuatro uno seis.
Dos cinco cinco tres.
Uno uno cinco seis.
Tres cuatro seis.
Seis cuatro cuatro.
Uno tres seis tres.
Uno seis uno cuatro.
Cinco cinco cuatro dos.
Tres dos.
Uno cuatro seis.
Cuatro cinco cuatro.
Tres seis cuatro cuatro.
Uno tres tres cuatro.
Seis cuatro.
Tres cinco cinco.
Dos tres.
