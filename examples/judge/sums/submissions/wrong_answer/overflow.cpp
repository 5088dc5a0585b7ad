#include <cstdio>

int main() {
    unsigned count, number, sum = 0;
    scanf("%u", &count);
    while (scanf("%u", &number) == 1) printf("%u\n", sum += number);
}
