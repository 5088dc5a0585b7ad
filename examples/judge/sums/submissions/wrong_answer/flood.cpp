#include <cstdio>

int main() {
    while (true) puts("1");
}
