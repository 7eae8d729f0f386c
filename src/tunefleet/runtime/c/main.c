/* The runner as a program. With any argument it only greets, which shows that it can run here. */
#include <stdio.h>

void tunefleet_serve(void);

int main(int count, char **arguments) {
    (void)arguments;
    puts("tunefleet:runner"); /* as devices/shells/install.py expects */
    fflush(stdout);
    if (count == 1) tunefleet_serve();
    return 0;
}
