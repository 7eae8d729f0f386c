/* Serves the runner from a program, for sanitizers and emulators. */
void tunefleet_serve(void);

int main(void) {
    tunefleet_serve();
    return 0;
}
