#include <cstdio>

int main() {
    long long count, number, sum = 0;
    scanf("%lld", &count);
    fprintf(stderr, "reading %lld numbers\n", count);
    while (scanf("%lld", &number) == 1) printf("%lld\n", sum += number);
}
