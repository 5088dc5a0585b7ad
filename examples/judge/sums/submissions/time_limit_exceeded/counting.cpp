#include <cstdio>

int main() {
    long long count, number;
    volatile long long sum = 0;
    scanf("%lld", &count);
    while (scanf("%lld", &number) == 1) {
        for (long long i = 0; i < 100 * number; i++) sum = sum + 1;
        printf("%lld\n", sum / 100);
    }
}
